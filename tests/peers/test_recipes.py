"""The recipes that need a heavy library."""

import sys

import pytest
from test_docs import recipes

pytest.importorskip("opacus", reason="run make test-peers")


@pytest.mark.usefixtures("scratch")
@pytest.mark.filterwarnings("ignore::UserWarning", "error::normparam.NormparamWarning")
@pytest.mark.parametrize("code", recipes(with_peers=True))
def test_a_recipe(code, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["recipe"])
    exec(compile(code, "recipes.md", "exec"), {"__name__": "example"})
