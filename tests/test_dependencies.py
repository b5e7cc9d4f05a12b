"""pyproject.toml declares what is imported, and nothing else."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DEVELOPING = ("dev", "bench")
DISTRIBUTIONS = {"backports": "backports-zstd", "fla": "fla-core", "hydra": "hydra-core", "yaml": "pyyaml"}
# The Makefile runs these, and of trl only the chat templates are read.
NOT_IMPORTED = {"coverage", "import-linter", "mypy", "pytest-xdist", "ruff", "trl", "types-pyyaml"}
NOT_IMPORTED |= {"flask", "flask-cors", "orjson"}  # moto and datatrove import them
DRIVERS = {"s3fs", "gcsfs", "adlfs"}  # fsspec does


def normal(name):
    return re.sub(r"[._]", "-", name.lower())


def declared(*lists):
    return {normal(re.match(r"[\w.-]+", line)[0]) for lines in lists for line in lines}


def imported(*folders):
    modules = set()
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "importorskip":
                modules.add(node.args[0].value)
    own = {"pretrain", "tests", "benchmarks", "examples", *(file.stem for file in ROOT.glob("examples/*.py"))}
    standard = {*sys.stdlib_module_names, "compression"}  # that one is new in Python 3.14
    packages = {module.partition(".")[0] for module in modules} - own - standard
    return {DISTRIBUTIONS.get(package, normal(package)) for package in packages}


def test_the_declared_dependencies_are_the_imported_ones():
    source = declared(PROJECT["dependencies"], *(EXTRAS[name] for name in EXTRAS if name not in DEVELOPING))
    assert imported("pretrain") == source - DRIVERS
    developing = declared(*(EXTRAS[name] for name in DEVELOPING))
    assert imported("tests", "benchmarks", "examples") - source == developing - source - NOT_IMPORTED
