"""`pretrain data show`."""

import argparse
from typing import TYPE_CHECKING

from pretrain.cli.main import PLUGIN_KEYS
from pretrain.compose.arguments import add_config_arguments, load_named_plugins
from pretrain.config.stored import with_plugins
from pretrain.console import log, readable_json
from pretrain.errors import UserError

if TYPE_CHECKING:
    from pretrain.data.batch import Batch
    from pretrain.run.directory import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "pretrain data show RUN --step N [--losses]"
    parser.add_argument("--step", type=int, metavar="N", help="the step whose batch to print")
    parser.add_argument("--losses", action="store_true", help="score each row with the checkpoint before it")
    parser.add_argument("--json", action="store_true", help="it always prints JSON, a line for each row")
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    step = arguments.step
    keys = [override for override in arguments.overrides if override.startswith(PLUGIN_KEYS)]
    runs = [override for override in arguments.overrides if override not in keys]
    if len(runs) != 1 or step is None or step < 1:
        raise UserError("Write: pretrain data show RUN --step N, where steps count from 1.")

    from pretrain.data.corpus import open_corpus
    from pretrain.data.loader import Loader
    from pretrain.data.provenance import documents_in
    from pretrain.data.tokenizer.loading import open_tokenizer
    from pretrain.run.directory import RunDirectory
    from pretrain.run.history import changed_files

    directory = RunDirectory(runs[0])
    load_named_plugins(keys)
    config, origin = directory.segment_at(step)
    config = with_plugins(config, directory.path)
    tokenizer = open_tokenizer(config, directory.tokenizer_dir if directory.tokenizer_dir.is_dir() else None)
    corpus = open_corpus(config, tokenizer)
    history = directory.history()
    if history and (changes := changed_files(history.segment_at(step).files, corpus.fingerprint)):
        raise UserError(
            f"The batch of step {step} cannot be made again, since the data has changed:\n  "
            + "\n  ".join(changes)
            + "\nPut the files back as they were."
        )

    loader = Loader(config, corpus, origin)
    batch = loader.read(step)
    losses = _row_losses(directory, batch) if arguments.losses else None
    for row, tokens in enumerate(batch.tokens.tolist()):
        source, stream, position, targets = loader.place(step, row)
        documents = documents_in(stream, position, position + targets + 1)
        sample = {
            "source": config.data.source_names[source],
            "documents": [document.as_json() for document in documents],
            **({"loss": losses[row]} if losses else {}),
            "text": tokenizer.decode(tokens),
            "tokens": tokens,
        }
        print(readable_json(sample))


def _row_losses(directory: "RunDirectory", batch: "Batch") -> list[float | None]:
    """With the latest weights that have not seen the batch, or else with the earliest."""
    from pretrain.checkpoint.catalog import list_checkpoints
    from pretrain.comm.world import World
    from pretrain.convert.init_from import open_source
    from pretrain.evaluate.saved import loaded_engine, starting_config, with_stored_model

    saved = list_checkpoints(directory.path)
    if not saved:
        raise UserError(f"--losses needs weights, and {directory.path} has no checkpoint yet.")
    step, path = max((entry for entry in saved if entry[0] < batch.step), default=saved[0])
    log.info("The losses are those of the checkpoint of step %d.", step)
    reader = open_source(str(path))
    config = with_stored_model(starting_config(str(path), reader), str(path), reader)
    losses = loaded_engine(config, World.join()).score(batch).losses
    counts = [losses.shape[1]] * len(losses) if batch.scored is None else batch.scored.sum(1).tolist()
    return [
        nats / count if count else None for nats, count in zip(losses.sum(1).tolist(), counts, strict=True)
    ]
