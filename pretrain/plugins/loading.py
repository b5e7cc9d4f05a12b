"""Imports plugins, each once, and remembers what each has registered."""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pretrain import registry
from pretrain.errors import UserError
from pretrain.plugins.blame import PluginError, blame
from pretrain.plugins.locate import Source, find_module, installed_path, locate
from pretrain.registry import Registry

Choices = dict[tuple[Registry, str], Any]


class Plugin(NamedTuple):
    source: Source
    choices: Choices  # what its import registered


loaded: dict[str, Plugin] = {}  # by `Source.name`
forgotten: list[Source] = []  # those that have been imported anew: what they patched stays patched
_lock = threading.RLock()


def are_loaded(names: Sequence[str], hashes: Sequence[str] = ()) -> bool:
    """Until they are, a config's names and options cannot be judged, and are taken as they stand."""
    if not all(name in loaded for name in names):
        return False
    return not hashes or [loaded[name].source.hash for name in names] == list(hashes)


def load(names: Sequence[str]) -> list[Source]:
    """Run these plugins' code, once. An edited one runs again, as do later ones, which may import it."""
    with _lock:
        importlib.invalidate_caches()
        sources: dict[str, Source] = {}
        known = len(forgotten)
        for source in map(locate, names):
            if source.name not in sources:
                if len(forgotten) > known:
                    _forget_older(source)
                plugin = _same_as(source) or _imported(source, beside=list(sources.values()))
                loaded[source.name] = plugin._replace(source=plugin.source._replace(name=source.name))
                sources[source.name] = loaded[source.name].source
                for (holder, name), choice in plugin.choices.items():  # another may have taken the name
                    holder.register(name)(choice)
        return list(sources.values())


def plugin_error(error: BaseException) -> PluginError | None:
    return blame(error, (plugin.source.root for plugin in loaded.values()))


def registered_by(names: Sequence[str], holder: Registry, name: str) -> bool:
    """Whether importing these plugins gives another process this choice."""
    home = f"{holder.plugin_of(name)}."
    return any(
        plugin.choices.get((holder, name)) is holder[name]
        or home.startswith(plugin.source.module.partition(".")[0] + ".")
        for plugin in (loaded[name] for name in names if name in loaded)
    )


def _same_as(source: Source) -> Plugin | None:
    return next((plugin for plugin in loaded.values() if plugin.source.hash == source.hash), None)


def _choices() -> Choices:
    holders = [table for table in vars(registry).values() if isinstance(table, Registry)]
    return {(holder, name): choice for holder in holders for name, choice in holder.registered().items()}


def _imported(source: Source, beside: list[Source]) -> Plugin:
    _forget_older(source)
    source = source._replace(module=_free_name(source, beside))
    before = _choices()
    path = sys.path
    bytecode = sys.dont_write_bytecode
    # Cached bytecode goes by size and whole seconds, so it could outlive an edit that the hash sees.
    sys.path = installed_path()
    sys.dont_write_bytecode = True
    hidden = [entry for entry in path if entry not in sys.path]
    try:
        _execute(source)
    except (Exception, SystemExit) as error:
        told = blame(error, [source.root]) or UserError(
            f"The plugin {source.name} cannot be imported: {error}"
        )
        if isinstance(error, ImportError) and (sibling := source.root.parent / f"{error.name}.py").is_file():
            told = PluginError(f"{told}\nList {sibling} before it in `plugins`, so that it is hashed too.")
        raise told from error
    finally:
        path[:] = [*hidden, *sys.path]
        sys.path = path
        sys.dont_write_bytecode = bytecode
    new = {key: choice for key, choice in _choices().items() if before.get(key) is not choice}
    return Plugin(source, {key: choice for key, choice in new.items() if key[0].plugin_of(key[1])})


def _forget_older(source: Source) -> None:
    """Let an edited plugin be imported anew."""
    for name, (older, choices) in list(loaded.items()):
        edited = older.root == source.root and older.hash != locate(name).hash
        if name == source.name or edited:
            del loaded[name]
            forgotten.append(older)
            _drop_modules(older.module.partition(".")[0], older.root)
            for (holder, key), choice in choices.items():
                holder.unregister(key, choice)


def _drop_modules(top: str, root: Path) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == top]:
        if _lies_in(name, root):
            del sys.modules[name]


def _lies_in(module: str, root: Path) -> bool:
    file = getattr(sys.modules[module], "__file__", None)
    return bool(file) and Path(str(file)).resolve().is_relative_to(root.resolve())


def _free_name(source: Source, beside: list[Source]) -> str:
    """A file's module has its own name, unless that is taken, as it is for random.py."""
    top, dot, inner = source.module.partition(".")
    if not Path(source.name).is_absolute():
        return source.module
    for older, _ in loaded.values():
        if older.module.partition(".")[0] == top and older.root != source.root and older not in beside:
            _drop_modules(top, older.root)
    if top in sys.modules:
        taken = not _lies_in(top, source.root)
    else:
        taken = find_module(top) not in (None, source.root)
    return f"{top}_{source.hash[:8]}{dot}{inner}" if taken else source.module


def _execute(source: Source) -> None:
    top = source.module.partition(".")[0]
    if Path(source.name).is_absolute() and top not in sys.modules:
        file = source.root / "__init__.py" if source.root.is_dir() else source.root
        spec = importlib.util.spec_from_file_location(top, file)
        assert spec and spec.loader
        sys.modules[top] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[top])
        except BaseException:
            _drop_modules(top, source.root)
            raise
    importlib.import_module(source.module)
