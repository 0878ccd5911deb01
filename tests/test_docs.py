"""Every example in the README, the manual and the docstrings runs."""

import ast
import doctest
import importlib
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import normparam
from normparam.cli.commands import command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"
MODULES = [
    module.name
    for module in pkgutil.walk_packages(normparam.__path__, "normparam.")
    if ">>>" in Path(importlib.util.find_spec(module.name).origin).read_text()
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.hub] * (page.stem == "pretrained"))
        for page in PAGES
        if blocks(page, "python") and page != RECIPES
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_a_pages_code_and_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    if page.stem == "distributed":
        Path("train.py").write_text(code)
        python(
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            "train.py",
        )
    else:
        exec(compile(code, str(page), "exec"), {"__name__": "example"})
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("normparam "):
            result = CliRunner().invoke(command, shlex.split(line, comments=True)[1:])
            assert result.exit_code == 0, result.output


def recipes(with_peers):
    parts = RECIPES.read_text().split("\n## ")[1:]
    return [
        pytest.param(code, id=part.partition("\n")[0])
        for part, code in zip(parts, blocks(RECIPES, "python"), strict=True)
        if with_peers == bool(re.search("This needs (diffusers|trl|jsonargparse|opacus)", part))
    ]


@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize("code", recipes(with_peers=False))
def test_a_recipe(code, monkeypatch):
    for setting in re.findall(r"_dynamo\.config\.(\w+)", code):
        if not hasattr(torch._dynamo.config, setting):
            pytest.skip(f"this torch has no {setting}")
        monkeypatch.setattr(torch._dynamo.config, setting, False)  # so that it is put back
    exec(compile(code, str(RECIPES), "exec"), {"__name__": "example"})


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    assert doctest.testmod(importlib.import_module(name)).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def prose(path):
        return re.sub(r"(?s)```.*?```", "", path.read_text())

    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall("^#+ (.*)", prose(target), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "part", ["", "functional", "schedules", "posthoc", "checkpoints", "layers"]
)
def test_the_reference_has_every_public_name(part):
    reference = (ROOT / "docs" / "api.md").read_text()
    names = (getattr(normparam, part) if part else normparam).__all__
    assert [name for name in names if not re.search(rf"[`.]{name}[`(.]", reference)] == []


def test_the_readme_runs_on_the_built_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "normparam", source / "normparam")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    code = "\n".join([*blocks(PAGES[0], "python"), "import normparam; print(normparam.__file__)"])
    printed = python("-c", code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert str(site) in printed
    assert (site / "normparam" / "py.typed").exists()


def test_the_table_of_warnings_is_that_of_the_code():
    texts, warning = [], []
    for path in (ROOT / "normparam").rglob("*.py"):
        tree = ast.parse(path.read_text())
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            name = ast.unparse(call.func)
            if name.endswith("warn"):
                warning.append(path.name)
            # `average` issues its report's warnings, which are listed where they are added.
            is_notice = name == "notify" and ast.unparse(call.args[0]) != "str(warning)"
            if is_notice or name.endswith("warnings.append"):
                parts = (each.value for each in ast.walk(call) if isinstance(each, ast.Constant))
                texts.append("".join(map(str, parts)))
    assert warning == ["_checks.py"]
    table = (ROOT / "docs" / "faq.md").read_text().partition("## Warnings")[2]
    listed = re.findall(r"^\| `(.*?)` \|", table, re.M)
    found = [[phrase for phrase in listed if phrase in text] for text in texts]
    assert sorted(found) == sorted([phrase] for phrase in listed)
