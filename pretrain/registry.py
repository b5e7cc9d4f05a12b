"""Everything that a config can choose by name. The built-in choices register exactly as a plugin's do."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pretrain.errors import UserError, suggest

T = TypeVar("T")


class Registry:
    """`builtins` is the module that registers our own choices. It is imported when they are first needed.

    Where the choices are functions, `arguments` names what they are called with.
    """

    def __init__(self, what: str, builtins: str | None = None, arguments: tuple[str, ...] = ()) -> None:
        self.what = what
        self._arguments = arguments
        self._builtins = builtins
        self._choices: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[T], T]:
        if not isinstance(name, str) or not name.isidentifier():
            raise UserError(f'{self.what.capitalize()} needs a name such as "mine", not {name!r:.80}.')

        def add(choice: T) -> T:
            if not _is_ours(choice) and name in self and _is_ours(self[name]):
                raise UserError(f"{name} is already {self.what} of pretrain's own. Choose another name.")
            if self._arguments and not _is_ours(choice) and not takes(choice, *self._arguments):
                raise UserError(f"{name} is {self.what}, so it must take ({', '.join(self._arguments)}).")
            self._choices[name] = choice
            return choice

        return add

    def registered(self) -> dict[str, Any]:
        """The choices so far. It imports no built-in ones."""
        return dict(self._choices)

    def unregister(self, name: str, choice: Any) -> None:
        """Unless another has taken the name since."""
        if self._choices.get(name) is choice:
            del self._choices[name]

    def find(self, key: str, name: str) -> Any:
        """The choice that the config's `key` names."""
        if name not in self:
            hint = suggest(name, self, list_all=True)
            raise UserError(f"{key}={name} is not a valid value. {hint} A plugin can add others.")
        return self[name]

    def plugin_of(self, name: str) -> str | None:
        """The module that registered a choice, unless it is one of ours."""
        return None if _is_ours(self[name]) else getattr(self[name], "__module__", "a plugin")

    def __getitem__(self, name: str) -> Any:
        return self._all()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._all()

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def _all(self) -> dict[str, Any]:
        if self._builtins:
            importlib.import_module(self._builtins)
        return self._choices


def _is_ours(choice: object) -> bool:
    return (getattr(choice, "__module__", None) or "").startswith("pretrain.")


def takes(function: Any, *args: object, **named: object) -> bool:
    """A call with other arguments would raise in our code, and pass through none of the plugin's lines."""
    try:
        inspect.signature(function).bind(*args, **named)
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        pass
    return True


def resolve(target: Any) -> Any:
    """A description names its torch code as "module:name", and so stays free of torch. Plugins need not."""
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


ACTIVATIONS = Registry("an activation", "pretrain.arch.activations")
ATTENTIONS = Registry("a kind of sequence mixer", "pretrain.arch.block")
FEED_FORWARDS = Registry("a kind of feed-forward layer", "pretrain.arch.block")
BLOCKS = Registry("a kind of block", "pretrain.arch.block")
METHODS = Registry("a method", "pretrain.methods")
OBJECTIVES = Registry("an objective", "pretrain.methods")
LOSSES = Registry("a loss", "pretrain.arch.losses")
RULES = Registry("an update rule", "pretrain.arch.rules")
SCHEDULES = Registry("a schedule", "pretrain.optim.schedules", ("config", "step", "warmup", "total"))
READERS = Registry("a reader", "pretrain.data.readers", ("file", "field"))
TRANSFORMS = Registry("a transform", "pretrain.methods")
CALLBACKS = Registry("a callback")
OPTIONS = Registry("a group of config keys")

# The config keys that hold a name, and where it is looked up.
CHOICES = {
    "model.activation": ACTIVATIONS,
    "model.attention": ATTENTIONS,
    "model.feed_forward": FEED_FORWARDS,
    "model.sparse_feed_forward": FEED_FORWARDS,
    "model.block": BLOCKS,
    "train.loss": LOSSES,
    "optim.name": RULES,
    "schedule.name": SCHEDULES,
}


def choices_of(config: Any) -> Iterator[tuple[str, Registry, str]]:
    """Each key that holds a name, with its registry and that name. A key may hold several."""
    for key, registry in CHOICES.items():
        value = functools.reduce(getattr, key.split("."), config)
        for name in dict.fromkeys(value if isinstance(value, list) else [value]):
            yield key, registry, name
    for name in config.data.transform_names:  # each source may have its own
        yield "data.transforms", TRANSFORMS, name
