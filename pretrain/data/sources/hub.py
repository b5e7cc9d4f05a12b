"""Hub data sets: `datasets` says which files make up a split, and our own readers read them.

Where a card has options that our readers lack, such as Parquet's `filters`, `datasets` reads the files.
"""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pretrain.console import log
from pretrain.data.cache import Cache, digest
from pretrain.errors import MachineFault, UserError, is_transient, retried, suggest
from pretrain.files import sync

FORM = "hf:OWNER/NAME[:CONFIG[:SPLIT]][@REVISION]"
ADDRESS = re.compile(
    r"hf:(?://datasets/)?(?P<repository>[\w.-]+(/[\w.-]+)?)(:(?P<name>[^:@]*)(:(?P<split>[^:@]*))?)?(@(?P<revision>.+))?"
)
_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>[^/]+)/(?P<path>.+)")
# Options of a card that do not change the rows, or that our readers tell from the file
_HARMLESS = {
    "name",
    "version",
    "data_dir",
    "data_files",
    "description",
    "features",
    "batch_size",
    "chunksize",
}
_DELIMITERS = (",", ";", "\t", "|")
_MARKERS = {"line": "\\n", "paragraph": "\\n\\n", "document": None}  # `sample_by` -> `split_on`


class Request(NamedTuple):
    repository: str
    name: str | None  # of the config
    split: str
    revision: str | None


class Listing(NamedTuple):
    urls: list[str]  # each names a commit
    reading_keys: dict[str, Any]  # the card's options, as keys of our readers
    other_options: list[str]  # those that our readers cannot follow


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """The hub's libraries raise many kinds of error, and the first line says why."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        cause = " ".join(lines[:3])[:500]
        if is_transient(error):
            raise MachineFault(f"The hub, or a disk, fails for now: {cause}") from None
        raise UserError(f"{failure}: {cause}") from None


def describe(address: str, default_split: str, cache: Cache) -> Listing:
    """The first answer is kept, so a run is pinned to its commit and needs no network."""
    request = _request(address, default_split)
    return Listing(*cache.remember(f"hub/{digest(request, 'with options')}.json", lambda: _ask(request)))


def list_files(address: str, default_split: str, cache: Cache) -> list[str]:
    """For runs of earlier releases, which are pinned by a record of the files alone."""
    request = _request(address, default_split)
    return cache.remember(f"hub/{digest(request)}.json", lambda: _ask(request).urls)


def converted(address: str, default_split: str, listing: Listing, cache: Cache) -> Path:
    """A Parquet file of the rows that `datasets` gives."""
    request = _request(address, default_split)

    @retried
    def write(draft: Path) -> None:
        import datasets

        log.info("Converting %s, whose card sets %s", address, ", ".join(listing.other_options))
        parts = _FILE.fullmatch(listing.urls[0])
        with explained(f"Cannot load {address}"):
            rows = datasets.load_dataset(
                request.repository,
                request.name,
                split=request.split,
                revision=unquote(parts["commit"]) if parts else request.revision,
                cache_dir=str(draft.parent / "datasets"),
            )
            rows.to_parquet(draft)
        sync(draft)

    return cache.once(f"hub/{digest(request, listing)}.parquet", write)


def _request(address: str, default_split: str) -> Request:
    parts = ADDRESS.fullmatch(address)
    if not parts:
        raise UserError(f"{address} is not a hub data set. Write {FORM}.")
    return Request(
        parts["repository"], parts["name"] or None, parts["split"] or default_split, parts["revision"]
    )


@retried
def _ask(request: Request) -> Listing:
    import datasets

    repository, name, split, revision = request
    with explained(f"{repository} is neither a local path nor a data set that the hub gives us"):
        config = datasets.load_dataset_builder(repository, name, revision=revision).config
    splits = config.data_files
    if split not in splits:
        raise UserError(
            f"{repository} has no split {split}. {suggest(split, map(str, splits))} Write {FORM}."
        )
    return Listing([str(url) for url in splits[split]], *_options_of(config))


def _options_of(config: Any) -> tuple[dict[str, Any], list[str]]:
    """Of a builder's config: our reading keys, and the names of the options for which we have none."""
    options = {
        option.name: getattr(config, option.name)
        for option in dataclasses.fields(config)
        if option.name not in _HARMLESS and getattr(config, option.name) != option.default
    }
    keys = {}
    if encoding := options.pop("encoding", None):
        keys["encoding"] = encoding
    if (sample_by := getattr(config, "sample_by", None)) in _MARKERS:
        keys["split_on"] = _MARKERS[sample_by]
        options.pop("sample_by", None)
    for name in ("sep", "delimiter"):
        if options.get(name) in _DELIMITERS:
            del options[name]
    return keys, sorted(options)


@retried
def download(url: str) -> Path:
    """Into the hub's own cache, where a file that is already there costs no request."""
    from huggingface_hub import hf_hub_download

    parts = _FILE.fullmatch(url)
    if not parts:
        raise UserError(f"{url} lies outside the hub. Download it, and give its path.")
    with explained(f"Cannot download {url}"):
        repository = parts["repository"]
        commit = unquote(parts["commit"])
        return Path(hf_hub_download(repository, parts["path"], repo_type="dataset", revision=commit))
