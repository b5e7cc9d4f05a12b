"""Resolves `${oc.env:NAME}` without copying a credential into a config, which is saved and shared."""

import os
import re
import shlex
from typing import Any

from omegaconf import OmegaConf

from pretrain.config.origins import flatten
from pretrain.config.section import as_list
from pretrain.errors import UserError

_REFERENCE = re.compile(r"""(?<!\\)\$\{\s*oc\.env:\s*['"]?(\w+)['"]?\s*(?:,\s*([^{}]*?)\s*)?\}""")
_CREDENTIAL_NAME = re.compile(
    r"(^|[_-])(TOKEN|SECRET|PASS(WD|WORD)?|(API|ACCESS|PRIVATE)[_-]?KEY|KEY$|JWT|CREDENTIALS?|AUTH|PAT$)([_-]|$)"
    r"|PASSW(OR)?D|PASSPHRASE|(?<=\w)(TOKEN|SECRET)$",
    re.IGNORECASE,
)
_ANY_REFERENCE = re.compile(r"(?<!\\)\$\{\s*oc\.env:")
# With the name that takes the value, as in `--env HF_TOKEN=${oc.env:MINE}`.
_ASSIGNED = re.compile(r"""(?:\b([\w-]+)=['"]?)?(?<!\\)\$\{\s*oc\.env:\s*['"]?(\w+)""")
_SHORTEST_CREDENTIAL = 8
_CLOSED_QUOTES = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?P<open>['"])""", re.DOTALL)


def resolve_interpolations(composed: Any) -> Any:
    """The plain values of an OmegaConf config. In `slurm.setup`, the job's shell reads the environment."""
    written: Any = OmegaConf.to_container(composed)
    for key, value in flatten(written):
        if key != "slurm.setup":
            _refuse_credentials(key, value)
        elif _ANY_REFERENCE.search(str(value)):
            OmegaConf.update(composed, key, [_left_to_shell(line) for line in as_list(value)], merge=False)
    return OmegaConf.to_container(composed, resolve=True)


def _left_to_shell(line: Any) -> Any:
    """`${oc.env:NAME}` becomes `${NAME?}`, which ends the job if the variable is not set."""

    def shell_form(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        expansion = rf"\${{{name}?}}"  # the backslash hides it from OmegaConf
        if default is not None:
            default = default.strip("'\"")
            expansion = rf"\${{{name}-{shlex.quote(default) if _open_quote(reference) is None else default}}}"
        return f"'\"{expansion}\"'" if _open_quote(reference) == "'" else expansion

    if not isinstance(line, str):
        return line
    rewritten = _REFERENCE.sub(shell_form, line)
    if _ANY_REFERENCE.search(rewritten):
        raise UserError(
            "slurm.setup nests one interpolation in an ${oc.env:...}, whose value would then be saved. "
            "Write it for the shell, as in \\${FIRST:-$SECOND}."
        )
    return rewritten


def _open_quote(reference: re.Match[str]) -> str | None:
    """The shell's quote within which this lies."""
    before = _REFERENCE.sub("", reference.string[: reference.start()])
    return next((part["open"] for part in _CLOSED_QUOTES.finditer(before) if part["open"]), None)


def _refuse_credentials(key: str, value: Any) -> None:
    for target, name in _ASSIGNED.findall(str(value)):
        content = os.environ.get(name, "")
        is_setting = len(content) < _SHORTEST_CREDENTIAL or content.isdigit() or _names_a_place(name, content)
        if not is_setting and (_CREDENTIAL_NAME.search(name) or _CREDENTIAL_NAME.search(target)):
            raise UserError(
                f"{key} reads ${{oc.env:{name}}}, which is named as a credential, and a run saves its "
                f"config. Leave it out: every rank inherits {name} from your environment, under SLURM too. "
                "If it is no secret, write the value itself."
            )


def _names_a_place(name: str, content: str) -> bool:
    """A random key may start with a slash too."""
    return name.upper().endswith(("_DIR", "_PATH", "_FILE", "_CACHE")) or (
        content.startswith(("/", "~", "./")) and os.path.exists(os.path.expanduser(content))  # noqa: PTH110, PTH111
    )
