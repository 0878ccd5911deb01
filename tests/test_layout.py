"""The package's own rules: how imports run, and what stays in one file or folder."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import normparam

PACKAGE = Path(normparam.__file__).parent
LEVELS = ["_undo", "_checks", "_torch", "linalg", "layers", "schedules", "migrate", "weights"]
LEVELS += ["spectral", "functional", "checkpoints", "averaging", "posthoc", "diagnostics"]
LEVELS += ["lightning", "transformers", "the top", "cli"]
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
}


def paths_in(source, package):
    """All that `source` imports from `normparam`, wherever in the file, as lists of names."""
    paths = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            module = node.module.split(".") if node.module else []
            paths += [[*start, *module, alias.name] for alias in node.names]
    return [path[1:] for path in paths if path[0] == "normparam"]


def imported(source, package):
    """The first name under `normparam` of each."""
    return {[*path, "the top"][0] for path in paths_in(source, package)}


def graph_of(sources):
    """For each file, the files that it imports."""

    def file_of(path):
        names = [
            ".".join(each)
            for each in (path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"])
        ]
        return next((name for name in names if name in sources), "__init__")

    return {
        name: set(map(file_of, paths_in(source, ["normparam", *name.split(".")[:-1]]))) - {name}
        for name, source in sources.items()
    }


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


def test_no_files_import_each_other_even_for_types():
    hidden = {"a": "if TYPE_CHECKING:\n    from normparam.b import B", "b": "from . import a"}
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph_of(hidden)).prepare()
    graphlib.TopologicalSorter(graph_of(SOURCES)).prepare()


def test_only_the_public_functions_of_spectral_import_sync():
    users = {
        name
        for name, used in graph_of(SOURCES).items()
        if name.startswith("spectral.") and not name.startswith("spectral.sync.")
        if any(each.startswith("spectral.sync") for each in used)
    }
    assert users == {"spectral.api"}


def files_with(pattern):
    return {name for name, source in SOURCES.items() if re.search(pattern, source)}


def test_one_file_looks_at_the_stack_and_none_at_bytecode():
    looks = r"_getframe|currentframe|inspect\.stack|walk_(tb|stack)|\bf_(locals|back|code|globals)"
    assert files_with(looks) == {"_torch.frames"}
    assert files_with(r"co_code|co_consts|\bdis\b") == set()
    # The walker reads which globals an attribute's function names, in order to copy them.
    assert files_with("co_names") == {"weights.walk"}


def test_a_frame_is_never_matched_by_a_bare_name():
    tests = [line for line in SOURCES["_torch.frames"].splitlines() if "co_name" in line]
    assert tests
    assert all('and frame.f_globals.get("__name__") == module' in line for line in tests)


def test_only_a_norm_writes_its_state():
    field = r"\.(stage|moderate|spec|vectors|fingerprint|correction|target)"
    write = rf"\b(self|norm|member|each|own){field}( [-+*/|&]?= |(\.data)?\.[a-z_]+_\()"
    assert files_with(write) == {"spectral.base", "spectral.norm"}
    # A monitor's state is its own.
    steppers = {"spectral.norm", "spectral.api", "spectral.monitor"}
    assert files_with(r"(?<!def )step_in_place\(") == steppers


def test_global_hooks_are_installed_from_sync_alone():
    hooking = files_with(r"register_(optimizer_step|module_\w+_registration)\w*hook|register_step_")
    assert {name.rpartition(".")[0] for name in hooking} == {"spectral.sync"}


def test_no_class_name_is_defined_twice():
    names = re.findall(r"^class (\w+)", "\n".join(SOURCES.values()), re.M)
    # The manual gives the two trainers' callbacks one name, each in its own module.
    assert {name for name in names if names.count(name) > 1} == {"ModelAverageCallback"}
