"""Fills in the keys that earlier releases did not store in a config."""

from typing import Any

# A stored config lists every key. These have been there since the first release.
_ALWAYS_STORED = {
    *("train", "validation", "holdout", "mix", "stages", "max_epochs", "unique_tokens", "text_field"),
    *("encoding", "skip_bad_lines", "tokenizer", "token_dtype", "separator", "seq_len", "mask_documents"),
}


def with_data_version(data: Any) -> Any:
    """Releases before `data.version` 2 stored no version. `quoting` came with version 1."""
    if isinstance(data, dict) and "version" not in data and data.keys() >= _ALWAYS_STORED:
        return data | {"version": 1 if "quoting" in data else 0}
    return data
