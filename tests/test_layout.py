"""The package's own rules: imports run downwards, and torch's private names stay in one place."""

import ast
import re
from pathlib import Path

import pytest

import normparam

PACKAGE = Path(normparam.__file__).parent
LEVELS = ["_checks", "_torch", "linalg", "layers", "checkpoints", "spectral", "functional"]
LEVELS += ["averaging", "schedules", "posthoc", "diagnostics", "lightning", "transformers"]
LEVELS += ["the top", "cli"]


def imported(source, package):
    """The first name under `normparam` of everything that `source` imports from it."""
    paths = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            module = node.module.split(".") if node.module else []
            paths += [[*start, *module, alias.name] for alias in node.names]
    return {[*path, "the top"][1] for path in paths if path[0] == "normparam"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from normparam.cli.files import x", "cli"),
        ("from normparam import cli", "cli"),
        ("from normparam import audit", "audit"),
        ("import normparam.cli.files", "cli"),
        ("import normparam", "the top"),
        ("def f():\n    from ..cli import files", "cli"),
    ],
)
def test_every_spelling_of_an_import_is_seen(source, expected):
    assert imported(source, ["normparam", "spectral"]) == {expected}


def test_imports_run_downwards():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        if parts[0] not in ("__init__", "__main__"):
            found = imported(path.read_text(), ["normparam", *parts[:-1]])
            assert found <= set(LEVELS[: LEVELS.index(parts[0]) + 1]), path


def test_torchs_private_names_stay_in_one_package():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|_flat_weight|\._(modules|parameters|buffers)\b")
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"]
    assert [path.name for path in outside if private.search(path.read_text())] == []
