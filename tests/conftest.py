import os
import weakref

import pytest
import torch
from hypothesis import HealthCheck, settings
from ranks import Ranks

from normparam.spectral.sync.registry import registry

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("NORMPARAM_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated():
    torch.manual_seed(0)
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves it set


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def alone(monkeypatch):
    """Forget earlier tests' models. Steps look in on those that live, and counts see that."""
    monkeypatch.setattr(registry, "records", weakref.WeakKeyDictionary())
    monkeypatch.setattr(registry, "has_unseen_uses", False)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pair = Ranks(tmp_path_factory)
    yield pair
    pair.stop()
