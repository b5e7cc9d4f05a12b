"""`pretrain generate`."""

import argparse
import json
import math

from pretrain.cli.eval import SOURCE_HELP, saved_config
from pretrain.compose.arguments import add_config_arguments
from pretrain.config.origins import Level
from pretrain.console import log, printable, progress_bar
from pretrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="SOURCE", help=SOURCE_HELP)
    add_config_arguments(parser)
    add = parser.add_argument
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument(
        "--prompt",
        nargs="+",
        action="extend",
        metavar="TEXT",
        help="texts to continue (default: a new document)",
    )
    prompts.add_argument("--prompts", metavar="FILE", help="a file of them: one a line, or JSON Lines")
    add("--max-new-tokens", type=int, default=100, metavar="N", help="default: 100")
    add(
        "--temperature",
        type=float,
        default=0.8,
        metavar="T",
        help="0 takes the likeliest token (default: 0.8)",
    )
    add(
        "--top-p",
        type=float,
        default=0.95,
        metavar="P",
        help="sample from this much of the probability (default: 0.95)",
    )
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--json", action="store_true", help="print JSON")


def _check(arguments: argparse.Namespace) -> None:
    for flag, is_valid, wanted in (
        ("max-new-tokens", arguments.max_new_tokens > 0, "1 or more"),
        ("temperature", 0 <= arguments.temperature < math.inf, "0 or more"),
        ("top-p", 0 < arguments.top_p <= 1, "more than 0, up to 1"),
        ("seed", arguments.seed >= 0, "0 or more"),
    ):
        if not is_valid:
            raise UserError(
                f"--{flag} {getattr(arguments, flag.replace('-', '_'))} is not valid. Give {wanted}."
            )


def run(arguments: argparse.Namespace) -> None:
    from pretrain.evaluate.prompts import read_prompts
    from pretrain.evaluate.saved import end_tokens, fitting_tokenizer, loaded_engine

    _check(arguments)
    config, reader = saved_config(arguments, "generate")
    texts = arguments.prompt or [""]
    data = config.data
    named = config.keys_from(Level.COMMAND_LINE)  # a saved config's keys, or a file's, are the corpus's
    if arguments.prompts is not None:
        field = data.text_field if "data.text_field" in named else None
        texts = read_prompts(arguments.prompts, field, data.encoding if "data.encoding" in named else "utf-8")
    else:
        for key in sorted(named & {"data.text_field", "data.encoding"}):
            log.warning("%s has no effect without --prompts.", key)
    tokenizer = fitting_tokenizer(config)

    from pretrain.comm.world import World
    from pretrain.evaluate.generate import Sampling, generate, prompt_tokens

    # A command line's stray bytes and JSON's escapes can make surrogates, which no tokenizer takes.
    texts = [text.encode(errors="replace").decode() for text in texts]
    prompts = [
        tokenizer.within_rows(prompt_tokens(tokenizer, text), config.model.vocabulary) for text in texts
    ]
    ends = end_tokens(reader, tokenizer)
    sampling = Sampling(arguments.max_new_tokens, arguments.temperature, arguments.top_p, arguments.seed)
    engine = loaded_engine(config, World.alone())
    with progress_bar("Generating", len(prompts)) as advance:
        outputs = generate(engine, prompts, sampling, lambda new: new[-1] in ends, advance)
    samples = []
    for text, prompt, new in zip(texts, prompts, outputs, strict=True):
        # Decoded alone, the first new token could lose its leading space.
        whole = tokenizer.decode(prompt + [token for token in new if token not in ends])
        samples.append({"prompt": text, "text": whole[len(tokenizer.decode(prompt)) :], "tokens": new})
    if arguments.json:
        print(json.dumps({"samples": samples}))
    else:
        print(printable("\n\n---\n\n".join(f"{sample['prompt']}{sample['text']}" for sample in samples)))
