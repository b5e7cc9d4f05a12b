"""Plain text: a whole file, the parts between markers, or wikiextractor's articles."""

import bisect
import re
from collections.abc import Iterator

from pretrain.data.readers.opening import LONGEST_RECORD, TOO_LONG, BadRecord, TextFile
from pretrain.data.readers.options import Note
from pretrain.errors import UserError

ARTICLE = "<doc id="
_BLOCK = 2**18
_END_TOKEN = re.compile(r"<(\|end_?of_?text\||/s|eos)>", re.IGNORECASE)
_STRUCK_OUT = re.compile(r"[^\n>]<s>[^\n<]*</s>.?$")  # HTML, in the middle of a line
_CODE_FENCE = re.compile(r"^```", re.MULTILINE)
_LONGEST_CODE_BLOCK = 500  # characters
_MANY_MENTIONS = 8  # in one block


def document_marker(text: str) -> str | None:
    """The end token that stands between this text's documents. Prose may also just mention one."""
    for markers in _unquoted_end_tokens(text):
        before = text[max(0, markers.start() - 2) : markers.start()]
        after = text[markers.end() : markers.end() + 1]
        starts_line = before[-1:] in ("", "\n")
        ends_line = after in ("", "\n")
        if starts_line and ends_line:
            return markers[0]
        is_in_a_sentence = re.fullmatch(r"[\w,:] |.?\(", before) or (starts_line and after == " ")
        if markers[0].startswith("<|") and not is_in_a_sentence:  # </s> is also HTML
            return markers[0]
    return None


def _unquoted_end_tokens(text: str) -> Iterator[re.Match[str]]:
    """One in a short Markdown code block is quoted too. A long "block" lies between two stray fences."""
    fences = [] if "```" not in text else [fence.start() for fence in _CODE_FENCE.finditer(text)]
    for match in _END_TOKEN.finditer(text):
        after = bisect.bisect(fences, match.start())
        if match[0] == "</s>" and _STRUCK_OUT.search(text, max(0, match.start() - 80), match.end() + 1):
            continue
        around = text[max(0, match.start() - 1) : match.start()] + text[match.end() : match.end() + 1]
        is_fenced = (
            after % 2 and after < len(fences) and fences[after] - fences[after - 1] < _LONGEST_CODE_BLOCK
        )
        if around not in ('""', "''") and "`" not in around and not is_fenced:
            yield match


def _check_for_markers(file: TextFile, text: str) -> None:
    """A model that reads them as text learns to spell the end token, and never to end."""
    mentions = [markers[0] for markers in _unquoted_end_tokens(text)]
    if not mentions or not (document_marker(text) or len(mentions) >= _MANY_MENTIONS):
        return
    marker = document_marker(text) or mentions[0]
    if file.options.has_old_rules:
        file.note = Note(f"is one document, in which {marker} stays text.")
        return
    raise UserError(
        f"{file.name} holds {marker}, which may end its documents. If it does, add "
        f"'data.split_on=\"{marker}\"'. If it is text, add data.split_on=false."
    )


def read_plain(file: TextFile) -> Iterator[tuple[str, bool]]:
    """(text, whether it ends its document), since a document may have any size."""
    marker = file.options.split_on
    return _split(file, marker.replace("\\n", "\n")) if marker else _whole(file)


def _whole(file: TextFile) -> Iterator[tuple[str, bool]]:
    block = file.block(_BLOCK)
    following = file.block(_BLOCK)
    if block.startswith(ARTICLE):
        file.note = Note("is one document, <doc> tags and all. To read its articles, call it wiki_00.")
    if following or block.strip():
        while block:
            if not file.note and file.options.split_on is None:
                _check_for_markers(file, block + following[:16])
            yield block, not following
            block = following
            following = file.block(_BLOCK)


def _split(file: TextFile, marker: str) -> Iterator[tuple[str, bool]]:
    """The marker is dropped, with the line breaks around it."""
    rest = ""
    begun = False
    has_text = False
    kept = _BLOCK + len(marker)
    checks_lines = file.name in file.options.detected  # where it was not the user who chose the marker
    while True:
        block = file.block(_BLOCK)
        texts = (rest + block).split(marker)
        has_text |= len(texts) > 1
        rest = texts.pop() if block else ""
        for text in texts:
            if checks_lines and _END_TOKEN.fullmatch(text):
                _check_for_markers(file, text)
            if begun or text.strip():
                yield text.rstrip("\n") if begun else text.strip("\n"), True
            begun = False
        if not block:
            break
        if len(rest) > 2 * kept:
            yield rest[:-kept] if begun else rest[:-kept].lstrip("\n"), False
            rest = rest[-kept:]
            begun = True
    if not has_text and texts[0].strip() and not checks_lines:
        file.note = Note(f"does not hold data.split_on={file.options.split_on}, so it is one document.")


def read_articles(file: TextFile, field: str) -> Iterator[str | BadRecord]:
    """The lines between <doc ...> and </doc>."""
    for opening in filter(str.strip, file.lines()):
        if not opening.startswith(ARTICLE):
            raise BadRecord(f"this lies outside wikiextractor's {ARTICLE}...> and </doc>")
        lines = []
        size = 0
        while (line := file.next_line()).rstrip() != "</doc>":
            if not line or line.startswith(ARTICLE):
                raise BadRecord("an article has no </doc>; the file is cut short")
            if (size := size + len(line)) > LONGEST_RECORD:
                raise BadRecord(TOO_LONG)
            lines.append(line)
        yield "".join(lines).strip("\n")
