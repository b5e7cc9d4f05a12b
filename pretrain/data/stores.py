"""Object stores, through fsspec. Each store's driver finds its own credentials, which we never see."""

import os
import posixpath
import random
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pretrain.console import progress_bar
from pretrain.data.cache import Cache, digest
from pretrain.errors import Failure, MachineFault, UserError
from pretrain.files import publish, sync

TRANSFERS_AT_ONCE = 8
_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
}
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")

Listing = dict[str, dict[str, Any]]  # each object's details, by its name within a folder


class Folder:
    """The objects whose names start with a URL and a slash."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        scheme = url.partition("://")[0]
        if scheme not in (*_EXTRAS, "file"):
            raise UserError(f"{url} is a URL of a kind that is not read. Use s3://, gs://, az:// or a path.")
        self._is_local = scheme == "file"
        options = {"auto_mkdir": True} if self._is_local else {"use_listings_cache": False}
        try:
            self._store, self._path = fsspec.url_to_fs(self.url, **options)
        except ImportError:
            raise UserError(
                f"The URL {url} needs a driver: pip install 'pretrain[{_EXTRAS[scheme]}]'."
            ) from None
        except ValueError as error:
            raise UserError(f"Cannot open {url}: {error}") from None

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        """The drivers have retried by now, and raise many kinds of error."""
        try:
            yield
        except Failure:
            raise
        except Exception as error:
            is_users = (
                isinstance(error, PermissionError | FileNotFoundError) or "Credential" in type(error).__name__
            )
            cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            raise (UserError if is_users else MachineFault)(f"Cannot {action} {self.url}: {cause}") from None

    def _place(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def objects(self, deep: bool = True) -> Listing:
        """Empty if there is no such folder. A name that could lead out of a folder is left out."""
        with self._reporting("list"):
            try:
                entries = self._store.find(self._path, maxdepth=None if deep else 1, detail=True)
            except FileNotFoundError:
                return {}
        prefix = self._place("")
        names = {
            path.removeprefix(prefix): details for path, details in entries.items() if path.startswith(prefix)
        }
        return {name: names[name] for name in sorted(names) if not {"", ".", ".."} & set(name.split("/"))}

    def read(self, name: str) -> bytes:
        with self._reporting(f"read {name} of"):
            return self._store.cat_file(self._place(name))

    def download(self, name: str, target: Path) -> None:
        with self._reporting(f"download {name} of"):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._store.get_file(self._place(name), str(target))
            sync(target)

    def upload(self, files: Mapping[str, Path]) -> None:
        """One after another, in this order. An object appears only when it is whole."""
        for name, path in files.items():
            with self._reporting(f"upload {name} to"):
                if self._is_local:  # a file grows as it is written, unlike an object
                    draft = self._place(f"{name}.partial")
                    self._store.put_file(str(path), draft)
                    publish(Path(draft), Path(self._place(name)))
                else:
                    self._store.put_file(str(path), self._place(name))

    def rename(self, name: str, new_name: str) -> None:
        with self._reporting(f"rename {name} in"):
            self._store.cp_file(self._place(name), self._place(new_name))
            self._store.rm_file(self._place(name))

    def cached(self, objects: Listing, cache: Cache) -> Path:
        """A local folder with these objects under their names. Each version of one is downloaded once."""
        keys = {
            name: digest(f"{self.url}/{name}", [str(details.get(field)) for field in _VERSION_FIELDS])
            for name, details in objects.items()
        }

        def fetch(name: str) -> int:
            cache.once(f"objects/{keys[name]}", lambda draft: self.download(name, draft))
            return objects[name]["size"]

        def link(draft: Path) -> None:
            for name, key in keys.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                final = cache.root / "folders" / draft.name / name
                (draft / name).symlink_to(os.path.relpath(cache.root / "objects" / key, final.parent))

        missing = [name for name, key in keys.items() if not (cache.root / "objects" / key).exists()]
        random.Random().shuffle(missing)  # so that processes which share the cache share the work
        total = sum(objects[name]["size"] for name in missing)
        with (
            progress_bar(f"Downloading {self.url}", total) as advance,
            ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool,
        ):
            for size in pool.map(fetch, missing):
                advance(size)
        return cache.once(f"folders/{digest(keys)}", link)
