"""A file of prompts: one a line, or JSON records."""

import re
from collections.abc import Iterator
from pathlib import Path

from pretrain.data.cache import reading
from pretrain.data.readers import JSON, PLAIN, format_in
from pretrain.data.readers.fields import matches, text_of, value_at
from pretrain.data.readers.json_records import BLANK_LINE, read_json
from pretrain.data.readers.opening import BadRecord, TextFile
from pretrain.errors import UserError


def read_prompts(name: str, field: str | None, encoding: str = "utf-8") -> list[str]:
    """In the file's order, without blank lines. With no `field`, a record's is `prompt`, or else `text`."""
    with reading(name), TextFile(Path(name).expanduser(), name, encoding) as file:
        kind = format_in(file)
        if kind not in (JSON, PLAIN):
            raise UserError(f"--prompts {name} is neither plain text nor JSON Lines. Save it as one of them.")
        if kind is JSON or _starts_with_a_record(file.head.decode(file.encoding, "ignore"), field):
            prompts = list(_from_records(file, field))
        else:  # joined files keep their byte-order marks
            lines = (line.strip("\ufeff\n\x1a") for line in file.lines())
            prompts = [line for line in lines if line.strip()]
    if not prompts:
        raise UserError(f"--prompts {name} holds no prompt. Give one a line, or JSON Lines.")
    return prompts


def _starts_with_a_record(start: str, field: str | None) -> bool:
    """Notepad adds `.txt` to any name. But a line that only opens an object is a prompt, to be continued."""
    if not (line := re.match(r'\W*\{\s*".*', start)):
        return False
    return bool(field or line[0].rstrip().endswith("}") or re.search(r'"(prompt|text)"\s*:', start))


def _from_records(file: TextFile, field: str | None) -> Iterator[str]:
    """No bad record is skipped, since the answers would no longer line up with the file."""
    for record in read_json(file, None):
        if record is BLANK_LINE:
            continue
        if isinstance(record, BadRecord):
            raise record
        names = record if isinstance(record, dict) else ()
        text_field = field or (
            "text" if matches("text", names) and not matches("prompt", names) else "prompt"
        )
        if value_at(record, text_field) is None:
            raise BadRecord('the prompt is null; for a new document, give ""')
        yield text_of(record, text_field)
