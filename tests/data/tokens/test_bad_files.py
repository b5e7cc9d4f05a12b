"""Token files and their masks that are not what they seem."""

import gzip
import io
import struct

import numpy as np
import pytest

from pretrain.errors import UserError
from tests.support.data import corpus_of, data_config

IDS = np.arange(1, 41, dtype="<u2")


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def index(version=1, code=8, rest=b""):
    return b"MMIDIDX\0\0" + struct.pack("<QBQQ", version, code, 1, 2) + rest


REFUSED = {
    "not an index": ({"a.bin": IDS.tobytes(), "a.idx": b"something else"}, r"a\.idx"),
    "a newer index": ({"a.bin": IDS.tobytes(), "a.idx": index(version=2)}, "version 2"),
    "a cut index": ({"a.bin": IDS.tobytes(), "a.idx": index(rest=bytes(5))}, r"a\.idx"),
    "litgpt's floats": ({"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 6, 4) + bytes(16)}, "type code 6"),
    "compressed": ({"a.bin": gzip.compress(IDS.tobytes())}, r"a\.bin"),
    "half an id": ({"a.bin": IDS.tobytes()[:-1]}, r"a\.bin"),
    "a broken header": ({"a.npy": npy(IDS).replace(b"'descr'", b"'descr(")}, r"a\.npy"),
    "a mask of weights": ({"a.npy": npy(IDS), "a_mask.npy": npy(IDS / 40)}, "other than 0 and 1"),
    "a short mask": ({"a.npy": npy(IDS), "a_mask.npy": npy(np.ones(39, bool))}, "one number for each"),
    "a pickled mask": ({"a.npy": npy(IDS), "a_mask.npy": npy(IDS.astype(object))}, "one number for each"),
    "labels": ({"a.npy": npy(IDS), "a_labels.npy": npy(np.full(40, -100))}, "a_loss_mask.npy"),
}


def opened(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return corpus_of(data_config(folder, folder / next(iter(files)))).training["train"]


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused_by_name(tmp_path, case):
    files, cause = REFUSED[case]
    with pytest.raises(UserError, match=cause):
        opened(tmp_path, files)


def test_padding_is_masked_by_the_attention_mask_beside_it(tmp_path):
    mask = np.arange(40).reshape(4, 10) % 10 < 3
    stream = opened(tmp_path, {"input_ids.npy": npy(IDS.reshape(4, 10)), "attention_mask.npy": npy(mask)})
    stream.unscore(0, scored := np.ones(40, bool))
    assert (scored == mask.ravel()).all()
