"""WebDataset's tar files, and wikiextractor's folders."""

import bz2
import gzip
import io
import json
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from pretrain.data.readers import Documents, ReadOptions
from pretrain.errors import UserError
from tests.support.data import read_texts


def tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return out.getvalue()


def documents(folder, content):
    (path := folder / "a.tar").write_bytes(content)
    return (text for text, _ in Documents(path, path.name, ReadOptions()))


SAMPLES = {
    "v1.0/a.json": b'{"text": "not this", "url": "x"}',
    "v1.0/a.txt": "café".encode(),
    "v1.0/._a.txt": b"\0\5",
    "v1.0/b.jpg": bytes(2000),
    "v1.0/b.json": b'{"text": "two", "url": "y"}',
    "v1.0/c.json.gz": gzip.compress(b'{"text": "three", "url": "z"}'),
}


def test_a_sample_is_a_document(tmp_path):
    (root := tmp_path / "shards").mkdir()
    (root / "0.tar").write_bytes(tar(SAMPLES))
    (root / "1.tar.gz").write_bytes(gzip.compress(2 * tar(SAMPLES)))
    (root / "sizes.json").write_text('{"0.tar": 3}')
    assert read_texts(tmp_path, root) == ["café", "two", "three"] * 3
    assert read_texts(tmp_path, root, text_field="url") == list("xyz") * 3


def test_a_tar_of_other_files_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.tar, sample 1: in a, .*jsonl.* unpack"):
        list(documents(tmp_path, tar({"a.jsonl": b"{}"})))


def test_no_cut_or_damaged_header_passes_for_the_end(tmp_path):
    whole = tar(SAMPLES)
    for size in range(0, len(whole.rstrip(b"\0")), 128):
        with pytest.raises(UserError, match="cut short"):
            list(documents(tmp_path, whole[:size]))
    with pytest.raises(UserError, match="damaged"):
        list(documents(tmp_path, whole[:1024] + b"?" + whole[1025:]))


@pytest.mark.parametrize("name", ["a.txt", "a.jpg", "no-suffix"])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
@pytest.mark.parametrize("size", [2**60, -512])
def test_an_absurd_size_is_refused(tmp_path, name, kind, size):
    header = tarfile.TarInfo(name)
    header.size, header.type = size, kind
    with pytest.raises(UserError, match="cut short or damaged"):
        list(documents(tmp_path, header.tobuf(tarfile.GNU_FORMAT) + bytes(2048)))


def test_memory_does_not_grow_with_the_samples(tmp_path):
    peaks = []
    for count in (100, 1000):
        texts = documents(tmp_path, tar({f"{index}.txt": b"a" for index in range(count)}))
        tracemalloc.start()
        assert sum(1 for _ in texts) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 200_000


def test_the_root_of_wikiextractor(tmp_path):
    article = '<doc id="1" url="u" title="{0}">\n{0}\n\nAbout {0}.\n\n</doc>\n'.format
    for folder in ("AA", "AB"):
        (tmp_path / "text" / folder).mkdir(parents=True)
    (tmp_path / "text/AA/wiki_00").write_text(article("A") + article("B"))
    (tmp_path / "text/AA/wiki_01.bz2").write_bytes(bz2.compress(article("C").encode()))
    (tmp_path / "text/AB/wiki_00").write_text(
        json.dumps({"id": "4", "title": "D", "text": "About D."}) + "\n"
    )
    assert read_texts(tmp_path, tmp_path / "text") == [*(f"{x}\n\nAbout {x}." for x in "ABC"), "About D."]
    (tmp_path / "text/AA/wiki_00").write_text(article("A")[:-4])
    with pytest.raises(UserError, match=r"wiki_00, line 6: .*cut short"):
        read_texts(tmp_path, tmp_path / "text")


def test_files_of_their_own_writers(tmp_path):
    """From webdataset 1.0.2's TarWriter, and wikiextractor 3.1.0 with and without `--json --compress`."""
    samples = Path(__file__).parents[2] / "samples" / "archives"
    assert read_texts(tmp_path, samples / "webdataset.tar.gz") == ["One café.", "Two."]
    river, cafe = "A river runs to the sea.\nIt is wet.", "A café sells tea."
    assert read_texts(tmp_path, samples / "wikiextractor") == [
        river,
        cafe,
        f"River\n\n{river}",
        f"Café\n\n{cafe}",
    ]


def test_an_ordinary_archive_is_read_with_a_warning(tmp_path, said):
    (path := tmp_path / "a.tar").write_bytes(tar({"val/1.txt": b"x", "val/2.txt": b"y"}))
    assert read_texts(tmp_path, path) == ["x", "y"] and "WARNING" not in said.text
    path.write_bytes(tar(dict.fromkeys(["c/1.txt", "c/essay"], b"x")))
    assert read_texts(tmp_path, path) == ["x"]
    assert "suffix (1, such as 'c/essay')" in said.text
