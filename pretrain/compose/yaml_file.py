"""Reading a user's YAML file of config keys. The schema, not YAML, says whether a value is text."""

import os
import re
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pretrain.config import Config
from pretrain.config.section import Section
from pretrain.errors import UserError

MOST_BYTES = 2**24
MOST_VALUES = 10**6
MOST_REPEATED = 10**4  # values that aliases repeat
_TAG = "tag:yaml.org,2002:"
_HEADER = re.compile(r"\ufeff?(?:[ \t\r]*(?:#.*|---[ \t\r]*)?\n)*?(?:---)?[ \t]*#[ \t]*@package[ \t]+(\S+)")
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_EXPONENT = re.compile(r"[-+]?\d+(_\d+)*(\.\d*)?[eE][-+]?\d+", re.ASCII)  # YAML 1.1 takes 1e-3 for text
_VARIABLE = re.compile(r"(?:^@?|/)\$([A-Za-z_]\w*)")


def _kinds(annotation: Any, parts: Sequence[str]) -> set[Any]:
    """The types that the schema allows at a key. A list stands for its items."""
    origin = typing.get_origin(annotation)
    inner = typing.get_args(annotation)
    if origin in (typing.Annotated, list):
        return _kinds(inner[0], parts)
    if origin in (typing.Union, types.UnionType):
        return {kind for child in inner if child is not type(None) for kind in _kinds(child, parts)}
    if origin is dict:
        return _kinds(inner[1], parts[1:]) if parts else set()
    if not parts:
        return {annotation}
    field = annotation.model_fields.get(parts[0]) if _is_section(annotation) else None
    return _kinds(field.annotation, parts[1:]) if field else set()


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def _holds_keys(key: Sequence[str]) -> bool:
    return any(map(_is_section, _kinds(Config, key)))


def wants_text(key: Sequence[str]) -> bool:
    return _kinds(Config, key) == {str}


def read_yaml(path: Path, group: str | None = None, is_final: bool = False) -> tuple[Any, str | None]:
    """The values, and the package that a `# @package` line gives.

    A preset's keys lie in that package, or else in its `group`. A final file is one that we wrote.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise UserError(f"it is larger than {MOST_BYTES:,} bytes, so it is no config.")
        loader = yaml.SafeLoader(data)
        root = loader.get_single_node()
        header = _HEADER.match(data.decode(loader.encoding or "utf-8"))
        package = header[1] if header else None
        if root is None or root.tag == f"{_TAG}null":
            return None, package
        _check_size(root)
        place = (package or group).replace("_group_", group).split(".") if group else []
        return _value(root, tuple(part for part in place if part != "_global_"), is_final), package
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path} is not UTF-8 text, at position {error.position}. Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    except (ValueError, LookupError) as error:  # a value that contradicts its tag
        raise UserError(f"{path} is not valid YAML: {error!s:.200}") from None


def _check_size(root: yaml.Node) -> None:
    nodes = [root]
    written = set()
    for visited, node in enumerate(nodes, 1):
        written.add(id(node))
        if isinstance(node, yaml.CollectionNode):
            nodes += [item[1] if isinstance(item, tuple) else item for item in node.value]
        if visited - len(written) > MOST_REPEATED:
            raise UserError(f"its aliases repeat more than {MOST_REPEATED:,} values.")
        if len(nodes) > MOST_VALUES:
            raise UserError(f"it has more than {MOST_VALUES:,} values, with its aliases written out.")


def _value(node: yaml.Node, key: tuple[str, ...], is_final: bool) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, key, is_final) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, key, is_final)
    merged: dict[str, Any] = {}
    mapping: dict[str, Any] = {}
    for name, inner in node.value:
        if not isinstance(name, yaml.ScalarNode) or name.value in mapping:
            raise UserError(f"line {name.start_mark.line + 1} has a duplicate key, or one that is no name.")
        if name.tag == f"{_TAG}merge":
            for part in inner.value if isinstance(inner, yaml.SequenceNode) else [inner]:
                if not isinstance(part, yaml.MappingNode):
                    raise UserError(f"line {name.start_mark.line + 1} merges what is no mapping.")
                merged = _value(part, key, is_final) | merged
        else:
            mapping[name.value] = _value(inner, (*key, *_parts(key, name.value)), is_final)
    return merged | mapping


def _parts(parent: Sequence[str], name: str) -> list[str]:
    """A dot separates keys, except in a name of the user's own, such as a source's."""
    return name.split(".") if _holds_keys(parent) else [name]


def _scalar(node: yaml.ScalarNode, key: tuple[str, ...], is_final: bool) -> Any:
    """As on the command line: 0100 is not octal, 30:00 is not in base 60, and nothing is a date."""
    text = node.value
    kind = node.tag.removeprefix(_TAG)
    if kind == "null":
        return None
    if kind != "bool" or text.lower() not in ("true", "false"):
        if wants_text(key) or "defaults" in key:
            if not is_final and key[0] not in ("slurm", "log"):
                _refuse_variable(key, text)
            return text
        if node.style is None and _INTEGER.fullmatch(text):
            return int(text)
        if node.style is None and _EXPONENT.fullmatch(text):
            return float(text)
        if kind in ("timestamp", "value") or (kind in ("int", "float") and ":" in text):
            return text
    return yaml.constructor.SafeConstructor().construct_object(node)


def _refuse_variable(key: Sequence[str], text: str) -> None:
    if (variable := _VARIABLE.search(text)) and not os.path.exists(text):  # noqa: PTH110 (never raises)
        raise UserError(
            f"{'.'.join(key)} is {text}, and no shell reads this file. For the environment variable, "
            f'write "{text.replace("$" + variable[1], "${oc.env:" + variable[1] + "}")}".'
        )


def nested(values: dict[str, Any], path: Path, parent: tuple[str, ...] = ()) -> dict[str, Any]:
    """`optim.lr: 1` becomes `optim: {lr: 1}`."""
    result: dict[str, Any] = {}

    def put(into: dict[str, Any], name: str, value: Any, key: tuple[str, ...]) -> None:
        if into.get(name) is None:
            into[name] = value
        elif isinstance(into[name], dict) and isinstance(value, dict):
            for inner, item in value.items():
                put(into[name], inner, item, (*key, inner))
        elif value is not None:
            raise UserError(f"{path} sets {'.'.join(key)} twice.")

    for name, value in values.items():
        first, *rest = _parts(parent, name)
        value = nested(value, path, (*parent, first, *rest)) if isinstance(value, dict) else value
        for part in reversed(rest):
            value = {part: value}
        put(result, first, value, (*parent, first))
    return result
