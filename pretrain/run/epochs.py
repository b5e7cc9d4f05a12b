"""What becomes of each source's cursor when a run's data, seed or sequence length changes.

A cursor counts samples of one shuffle. Under another, those that it has passed are not the ones that were
read, so the epoch in progress ends there.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from pretrain.checkpoint.damage import checksum
from pretrain.config import Config
from pretrain.console import log
from pretrain.data.sample_order import position_keys, stored_position

if TYPE_CHECKING:  # `status` reads histories, and needs no reader of data
    from pretrain.data.corpus import Corpus


class Shuffle(TypedDict):
    """All that decides a source's samples and their order, but for its name."""

    content: str
    seed: int
    seq_len: int
    samples: int  # in an epoch


class Place(NamedTuple):
    """Sources that have left the mix are kept, since they may return."""

    cursors: dict[str, int]
    shuffles: dict[str, Shuffle]


def shuffles_of(config: Config, corpus: "Corpus") -> dict[str, Shuffle]:
    seq_len = config.data.length_stages[1]
    return {
        name: Shuffle(
            content=checksum(" ".join(file.content_hash for file in stream.files).encode()),
            seed=config.train.seed,
            seq_len=seq_len,
            samples=stream.samples(seq_len),
        )
        for name, stream in corpus.training.items()
    }


def remap_cursors(place: Place, files: Mapping[str, str], config: Config, corpus: "Corpus") -> Place:
    """The place under `config`, of a run that has been reading `files`."""
    present = shuffles_of(config, corpus)
    known = set(files.values())
    cursors = dict(place.cursors)
    shuffles = place.shuffles | present
    begun = {name: _epochs_begun(place.cursors, name, old) for name, old in place.shuffles.items()}
    for name, now in present.items():
        old = place.shuffles.get(name)
        if old == now:
            continue
        # The same text may have been read under another name.
        epochs = [begun[other] for other, then in place.shuffles.items() if then["content"] == now["content"]]
        if old and old["content"] != now["content"]:
            retired = f"{name} {old['content']}"
            cursors[retired] = cursors.get(name, 0)
            shuffles[retired] = old
            for field, key in position_keys(name).items():
                if key in cursors:
                    cursors[position_keys(retired)[field]] = cursors[key]
            if any(file.content_hash in known for file in corpus.training[name].files):
                epochs.append(begun[name])
        if old or epochs:
            cursors[name] = max(epochs, default=0) * now["samples"]
            for key in position_keys(name).values():
                cursors.pop(key, None)
    return Place(cursors, shuffles)


def warn_of_new_epochs(before: Mapping[str, int], after: Mapping[str, int], config: Config) -> None:
    """For the cursors before and after an accepted change, or a branch."""
    for name in config.data.source_names:
        if after.get(name, 0) not in (0, before.get(name, 0)):
            log.warning(
                "The source %s starts a new epoch here, since its files, the seed or data.seq_len changed, "
                "so text may be read again. A seq_len that data.stages plans from the start repeats nothing.",
                name,
            )


def _epochs_begun(cursors: Mapping[str, int], name: str, shuffle: Shuffle) -> int:
    position = stored_position(cursors, name, shuffle["seq_len"])
    tokens_read = position.index * position.seq_len
    tokens_in_epoch = shuffle["samples"] * shuffle["seq_len"] // position.seq_len * position.seq_len
    return -(-tokens_read // max(1, tokens_in_epoch))
