"""A model's or a tokenizer's files on the hub, all from one commit. A name is `OWNER/NAME[@REVISION]`.

A file counts as absent only if the hub has said so. One that cannot be fetched is an error.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from pretrain.errors import UserError, retried

_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubUnreachable(UserError):
    """The hub gave no answer, and its cache on this machine has none either."""


@dataclass(frozen=True)
class Snapshot:
    repository: str
    commit: str

    @staticmethod
    def of(name: str, likely_files: tuple[str, ...]) -> "Snapshot | None":
        """Where a branch or tag points now, or without a network, where it pointed at the last download.

        The hub tells that along with any file. None if it has none of `likely_files`.
        """
        from huggingface_hub import errors, utils

        repository, _, revision = name.partition("@")
        try:
            utils.validate_repo_id(repository)
        except errors.HFValidationError:
            raise UserError(
                f"{name} does not exist. Give a path, or a hub name: OWNER/NAME or OWNER/NAME@REVISION."
            ) from None
        if _COMMIT.fullmatch(revision):
            return Snapshot(repository, revision)
        for file in likely_files:
            if path := _download(repository, revision or "main", file):
                return Snapshot(repository, path.parent.name)  # snapshots/COMMIT/FILE
        return None

    def __str__(self) -> str:
        return f"{self.repository}@{self.commit}"

    def file(self, name: str) -> Path | None:
        """Its path in the hub's cache, or None if the commit has no such file."""
        try:
            if self._is_known_absent(name):
                return None
            path = _download(self.repository, self.commit, name)
        except HubUnreachable:
            # Older clients kept no listing. Only a download of the whole repository brings this file.
            if self.is_downloaded(".gitattributes"):
                return None
            raise
        if not path:
            self._note_absent(name)
        return path

    def is_downloaded(self, name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.repository, name, revision=self.commit), str)

    def _is_known_absent(self, name: str) -> bool:
        """The hub's cache notes each file that was asked for in vain, and what `hf download` has listed."""
        from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

        try:
            if cached := try_to_load_from_cache(self.repository, name, revision=self.commit):
                return not isinstance(cached, str)
            return all(
                file.path != name for file in get_cached_repo_tree(self.repository, revision=self.commit)
            )
        except errors.CachedRepoTreeNotFoundError:
            return False

    def _note_absent(self, name: str) -> None:
        """For nodes with no network. The hub's client does so too, but not for a mirror's plain 404."""
        from huggingface_hub import constants, file_download

        folder = file_download.repo_folder_name(repo_id=self.repository, repo_type="model")
        note = Path(constants.HF_HUB_CACHE, folder, ".no_exist", self.commit, name)
        with contextlib.suppress(OSError):  # a shared cache may be read-only
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


@retried
def _download(repository: str, revision: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise UserError(
            f"{repository} is gated. Accept its terms on its page of the hub, "
            "and then log in with `hf auth login`, or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{repository} has no branch, tag or commit {revision}. Leave it out for the main branch."
        ) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{repository} is neither a path here nor a repository on the hub. "
            "If it is private, log in with `hf auth login`, or set HF_TOKEN."
        ) from None
    except Exception as error:  # the HTTP client's errors have no common base
        reason = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(reason, errors.HfHubHTTPError) and reason.response.status_code == 404:
            return None  # from a mirror, which lacks the hub's error codes
        cause = str(reason or error).strip().partition("\n")[0]
        raise HubUnreachable(
            f"{repository} is not a path here, and the hub did not give its {file}: {cause:.300} "
            f"Where there is a network, run `hf download {repository} --revision {revision}`. "
            "Or give a folder that holds its files."
        ) from None
