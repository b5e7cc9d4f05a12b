"""Tells an exception in a plugin as the user's mistake, with its file and line."""

import inspect
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.registry import takes

_LOST_PEER = ("connection closed by peer", "connection reset", "broken pipe", "remote process exited")
_LIBRARIES = ("pretrain", "torch")
_MACHINE_ERRORS = ("AcceleratorError", "DistBackendError", "DistNetworkError")  # torch's


class PluginError(UserError):
    """Unlike other mistakes, it may happen on some ranks only."""


def is_lost_peer(error: BaseException) -> bool:
    return any(sign in str(error).lower() for sign in _LOST_PEER)


def instance_of(kind: Any, model: object) -> Any:
    """Of an activation's or a loss's class. It gets the model's config if it needs an argument."""
    if takes(kind):
        return kind()
    if takes(kind, model):
        return kind(model)
    raise mistake_in(kind, "__init__", "it takes other arguments. Write `def __init__(self, model)`.")


def place_of(code: Any, method: str) -> str:
    """The file and line of a plugin's function, or of a method of its class."""
    name = getattr(code, "__name__", type(code).__name__)
    if hasattr(code, method):
        name = f"{name}.{method}"
    function = getattr(inspect.unwrap(getattr(code, method, code)), "__code__", None)
    if function is None:
        return f"{code!r:.200}"
    return f"{function.co_filename}, line {function.co_firstlineno}, in {name}"


def mistake_in(code: Any, method: str, cause: str) -> UserError:
    """A mistake in a plugin's class or function that raises nothing there."""
    return PluginError(f"The plugin {place_of(code, method)}: {cause}")


def mistake_at_call(cause: str) -> PluginError:
    """For our code that a plugin calls. It is told with the innermost line outside pretrain and torch."""
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    assert frame
    code = frame.f_code
    return PluginError(
        f"The plugin {code.co_filename}, line {frame.f_lineno}, in {code.co_qualname}: {cause}"
    )


def blame(error: BaseException, roots: Iterable[Path]) -> PluginError | None:
    """The error as that of the innermost line under one of `roots`, if it passed through one."""
    if type(error).__name__ in _MACHINE_ERRORS:
        return None
    places = [
        (frame.filename, frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)
    ]
    reason = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno, error.text))
        reason = error.msg
    folders = list(roots)
    for file, line, code in reversed(places):
        if any(Path(file).is_relative_to(root) for root in folders):
            what = type(error).__name__ + (f": {reason:.2000}" if reason else "")
            shown = f"\n    {code.strip():.200}" if code else ""
            return PluginError(f"The plugin {file}, line {line}, raised {what}{shown}")
    return None
