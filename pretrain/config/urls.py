"""URLs of object stores in a config."""

import re

from pretrain.errors import UserError

_SIGNATURE = re.compile(r"\?[^/]*=")  # a question mark alone is a glob's


def is_url(text: str) -> bool:
    return "://" in text and not text.startswith("hf:")


def check_url(key: str, url: str) -> None:
    """A config is saved with every checkpoint, so it may hold no credential. Nor may the message."""
    host = url.partition("://")[2].partition("/")[0]
    is_azure_account = url.startswith(("abfs", "az")) and ":" not in host  # CONTAINER@ACCOUNT
    if ("@" in host and not is_azure_account) or _SIGNATURE.search(url):
        raise UserError(
            f"{key} is a URL with a password or a signature, which would be saved. Give the plain URL, and "
            "put credentials where the store's driver looks, such as AWS_ACCESS_KEY_ID or ~/.aws/credentials."
        )


def check_urls(values: object, key: str = "") -> None:
    """Of a whole config. The `slurm` keys have rules of their own."""
    if isinstance(values, dict):
        for name, value in values.items():
            if key or name != "slurm":
                check_urls(value, f"{key}.{name}".lstrip("."))
    elif isinstance(values, list):
        for value in values:
            check_urls(value, key)
    elif isinstance(values, str) and re.match(r"\w+://", values):
        check_url(key, values)
