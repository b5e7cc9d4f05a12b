"""Runs a plugin's reader: a function from an open text file and `data.text_field` to documents."""

import functools
import inspect
import io
import marshal
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from pretrain.data.cache import digest
from pretrain.data.readers.opening import LONGEST_RECORD, TOO_LONG, BadRecord, TextFile
from pretrain.errors import Failure, UserError


class _OpenText(io.TextIOBase):
    """The usual methods of a file, over one that checks its bytes and counts its lines."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self.name = file.name

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> str:
        return self._file.block(-1 if size is None else size)

    def readline(self) -> str:  # type: ignore[override]
        return self._file.next_line()


def read_with(reader: Callable[..., Any], file: TextFile, field: str) -> Iterator[str | BadRecord]:
    try:
        documents = reader(_OpenText(file), field)
        if documents is None or isinstance(documents, str):
            raise TypeError(f"it must yield documents, but returned {documents!r:.40}")
        for text in documents:
            if not isinstance(text, str):
                raise TypeError(f"a document must be a str, but it gave {text!r:.40}")
            text.encode()  # the tokenizer cannot take half of a surrogate pair
            yield text if len(text) <= LONGEST_RECORD else BadRecord(TOO_LONG)
    except (Failure, BadRecord):
        raise
    except Exception as error:
        code = _function(reader).__code__
        lines = [
            at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == code.co_filename
        ]
        place = f"{code.co_filename}, line {lines[-1] if lines else code.co_firstlineno}"
        raise UserError(
            f"{file.name}: its reader {code.co_name} ({place}) failed with "
            f"{type(error).__name__}: {error!s:.300}"
        ) from error


def _function(reader: Any) -> Any:
    function = inspect.unwrap(reader)
    if not inspect.isfunction(function):
        raise UserError(f"A reader must be a plain function of (file, field), not {reader!r:.80}.")
    return function


@functools.cache
def source_hash(reader: Any) -> str:
    """Of the whole file, which holds the reader's helpers too. One typed at a prompt has only its code."""
    function = _function(reader)
    try:
        source = "".join(inspect.findsource(function)[0])
    except OSError:
        source = marshal.dumps(function.__code__, 2).hex()  # later versions depend on reference counts
    return digest(function.__qualname__, source)
