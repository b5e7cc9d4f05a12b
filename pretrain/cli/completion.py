"""`pretrain completion`: a script that lists all words, so that pressing Tab starts no Python."""

import argparse
import importlib
import shlex

from pretrain.cli.main import COMMANDS

_SCRIPT = """\
_pretrain() {{
    local line=${{COMP_LINE:0:COMP_POINT}} words options keys
    local word=${{line##* }}
    case "${{COMP_WORDS[1]}}" in
{cases}
    esac
    if [ "$COMP_CWORD" -eq 1 ]; then words={commands}
    elif [[ $word == -* ]]; then words=$options
    elif [ -n "$keys" ] && [[ $word == *=* ]]; then words={presets}
    elif [ -n "$keys" ]; then words="$words "{keys}
    fi
    COMPREPLY=($(compgen -W "$words" -- "$word"))
    # bash replaces only what follows the equals sign.
    if [ -z "${{ZSH_VERSION-}}" ] && [[ $word == *=* && $COMP_WORDBREAKS == *=* ]]; then
        COMPREPLY=("${{COMPREPLY[@]#*=}}")
    fi
    if [[ ${{COMPREPLY[0]-}} == *= ]]; then compopt -o nospace 2>/dev/null; fi
    return 0
}}
complete -o default -F _pretrain pretrain
"""
_FOR_ZSH = """\
(( $+functions[compdef] )) || { autoload -U compinit && compinit; }
autoload -U bashcompinit && bashcompinit
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shell", choices=["bash", "zsh"], help='use it as: eval "$(pretrain completion bash)"'
    )


def _words(words: list[str]) -> str:
    return shlex.quote(" ".join(sorted(set(words))))


def _case(name: str) -> str:
    """A command's second words, its options, and whether it takes config keys."""
    module = importlib.import_module(f"pretrain.cli.{name}")
    words = list(getattr(module, "ACTIONS", ()))
    modules = [importlib.import_module(f"{module.__name__}_{action}") for action in words] or [module]
    options: list[str] = []
    takes_keys = False
    for command in modules:
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        for action in parser._actions:
            options += action.option_strings
            takes_keys |= action.dest == "overrides"
            if action.choices and not action.option_strings:
                words += action.choices
    return f"        {name}) words={_words(words)} options={_words(options)} keys={'yes' * takes_keys} ;;"


def run(arguments: argparse.Namespace) -> None:
    from pretrain.compose.arguments import PRESETS
    from pretrain.config.schema import all_keys

    presets = [f"{path.parent.name}={path.stem}" for path in PRESETS.glob("*/*.yaml")]
    presets = [f"+{preset}" if preset.startswith("experiment=") else preset for preset in presets]
    known = list(all_keys())
    leaves = [key for key in known if not any(other.startswith(f"{key}.") for other in known)]
    keys = [f"{key}=" for key in leaves] + [preset.partition("=")[0] + "=" for preset in presets]
    script = _SCRIPT.format(
        cases="\n".join(map(_case, COMMANDS)),
        commands=_words(list(COMMANDS)),
        presets=_words(presets),
        keys=_words(keys),
    )
    print(_FOR_ZSH + script if arguments.shell == "zsh" else script, end="")
