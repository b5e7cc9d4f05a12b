"""Where a plugin's code lies, and its hash. Nothing here imports it, nor a package above it."""

import hashlib
import os
import site
import sys
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from pretrain.errors import UserError

ENTRY_POINTS = "pretrain.plugins"


class MissingPlugin(UserError):
    pass


class Source(NamedTuple):
    name: str  # finds it again from any working directory: an installed module, or an absolute path
    module: str
    root: Path  # its file, or the outermost package around it
    hash: str


def is_path(name: str) -> bool:
    return name.endswith(".py") or not all(part.isidentifier() for part in name.split("."))


def short_name(name: str) -> str:
    """What a file and the module in it have in common."""
    return Path(name).name.removesuffix(".py") if is_path(name) else name.rpartition(".")[2]


def installed_path() -> list[str]:
    """sys.path without the working directory, which `python -m` and notebooks put on it."""
    here = str(Path.cwd())
    is_implicit = not sys.flags.safe_path and sys.path[:1] == [here] and here not in _asked_for()
    entries = sys.path[1:] if is_implicit else sys.path
    return [entry for entry in entries if Path(entry).is_absolute()]


def _asked_for() -> list[str]:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.normpath(entry) for entry in entries if Path(entry).is_absolute()]


def entry_point(name: str) -> str | None:
    """The module of an installed entry point, given by its own name or by the module's."""
    for distribution in metadata.distributions(path=installed_path()):
        for point in distribution.entry_points.select(group=ENTRY_POINTS):
            if name in (point.name, point.module):
                return point.module
    return None


def locate(name: str) -> Source:
    try:
        module = None if os.sep in name or name.endswith(".py") else entry_point(name)
        if module or not is_path(name):
            return _module_source(name, module)
        return _path_source(Path(name).expanduser())
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"plugins: cannot read {name}: {getattr(error, 'strerror', error)}.") from None


def find_module(module: str) -> Path | None:
    """An importable module's file or folder."""
    top, *inner = module.split(".")
    for finder in sys.meta_path:
        if spec := finder.find_spec(top, installed_path() if finder is PathFinder else None):
            if spec.submodule_search_locations is None:
                return None if inner else Path(spec.origin or top)
            candidate = (_inside(Path(folder), inner) for folder in spec.submodule_search_locations)
            return next(filter(None, candidate), None)
    return None


def _inside(folder: Path, parts: list[str]) -> Path | None:
    path = folder.joinpath(*parts)
    if (path / "__init__.py").is_file():
        return path
    return path.with_suffix(".py") if parts and path.with_suffix(".py").is_file() else None


def _module_source(name: str, declared: str | None) -> Source:
    module = declared or name
    path = find_module(module) or (None if declared else _inside(Path.cwd(), module.split(".")))
    if not path:
        raise MissingPlugin(
            f"plugins: there is no module {module}. Install it, or give the path of its .py file."
        )
    source = _path_source(path)
    folders = [*site.getsitepackages(), site.getusersitepackages(), *_asked_for()]
    # Only then will another process, in another working directory, find the same module by its name.
    if declared or str(path.parents[module.count(".")]) in folders:
        return source._replace(name=name, module=module)
    return source


def _path_source(given: Path) -> Source:
    path = Path(os.path.normpath(given.absolute()))
    path = path.parent if path.name == "__init__.py" else path
    if not path.exists():
        raise MissingPlugin(f"plugins: {given} does not exist. Give a .py file, or a module's name.")
    if not (path / "__init__.py").is_file() and not (path.suffix == ".py" and path.is_file()):
        raise UserError(f"plugins: {given} is neither a .py file nor a folder with an __init__.py.")
    root = path
    while (root.parent / "__init__.py").is_file() and root.parent.name.isidentifier():
        root = root.parent
    parts = path.relative_to(root.parent).with_suffix("").parts
    module = ".".join(part.replace(".", "_") for part in parts)
    return Source(str(path), module, root, _hash(root, path))


def _hash(root: Path, path: Path) -> str:
    """A file's sha256. In a package, that of all its .py files and of their places in it."""
    if root.is_file():
        return hashlib.sha256(root.read_bytes()).hexdigest()
    digest = hashlib.sha256(os.fsencode(path.relative_to(root)))
    for file in sorted(root.rglob("*.py")):
        inner = file.relative_to(root)
        if file.is_file() and not any(part.startswith(".") for part in inner.parts):
            digest.update(os.fsencode(inner) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
