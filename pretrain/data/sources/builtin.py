"""`builtin:python-docs`: English text that Python ships, for a first run with no files and no network."""

import ast
import json
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from pretrain.data.cache import Cache, digest
from pretrain.errors import UserError
from pretrain.files import write_atomically

NAME = "builtin:python-docs"
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def builtin_file(name: str, cache: Cache) -> Path:
    if name != NAME:
        raise UserError(f"{name} is not a built-in corpus. The only one is {NAME}.")
    return cache.once(f"builtin/python-docs-{digest(sys.version)}.jsonl", _write)


def _write(path: Path) -> None:
    from pydoc_data.topics import topics

    # In order of hash, so that the held-out end is a fair sample.
    documents = sorted({*topics.values(), *_module_texts()} - {""}, key=digest)
    write_atomically(path, "".join(json.dumps({"text": text}) + "\n" for text in documents))


def _module_texts() -> Iterator[str]:
    """Each library module's docstrings. The modules are parsed, never imported."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in library.iterdir() if path.is_dir() and path.name not in _NOT_LIBRARY]
    for path in [*library.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))]:
        if _NOT_LIBRARY.isdisjoint(path.relative_to(library).parts):
            try:
                with warnings.catch_warnings(action="ignore"):
                    module = ast.parse(path.read_bytes())
            except (SyntaxError, FileNotFoundError, PermissionError):
                continue
            yield "\n\n".join(_docstrings(module))


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED):
        if text := ast.get_docstring(node):
            yield text
        for child in node.body:
            yield from _docstrings(child)
