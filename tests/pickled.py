"""Pickles every public name of a release: `python tests/pickled.py` writes the installed one's.

A released version's folder is never rewritten.
"""

import copy
import functools
import importlib
import importlib.util
from pathlib import Path

import torch
from torch import nn

import normparam

FOLDER = Path(__file__).parent / "fixtures" / "pickles"
PARTS = ["", ".checkpoints", ".functional", ".layers", ".posthoc", ".schedules"]


def public_callables():
    modules = [importlib.import_module(f"normparam{part}") for part in PARTS]
    found = {f"{m.__name__}:{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in found.items() if callable(value)}


def releases_with(file):
    """As pytest parameters: the sample of that name from each release that has one."""
    paths = sorted(FOLDER.glob(f"*/{file}"))
    assert paths
    return {"argvalues": paths, "ids": [path.parent.name for path in paths]}


def net():
    torch.manual_seed(0)
    return nn.Sequential(normparam.spectral_norm(nn.Linear(10, 3)))


def faulty():
    """A layer that keeps a tensor in a plain attribute, which an audit finds."""
    layer = nn.Linear(3, 3)
    del layer.bias
    layer.bias = torch.ones(3)
    return layer


def averaged(callback):
    """Give the callback an average of two updates, with a value that the live model lacks."""
    callback.average = average = normparam.ModelAverage(net(), 0.5, 0)
    for bias in (4.0, 8.0):
        nn.init.constant_(average.module[0].bias, bias)
        average.update_average()
    return callback, average.averaged_state_dict()


def drift(average, steps):
    for step in steps:
        nn.init.constant_(average.module.weight, step % 7)
        average.update_average()
    return average.averaged_model.weight.item()


def write_defaults(folder):
    """An average at its default settings, past `start_iteration`, and how it went on."""
    average = normparam.ModelAverage(nn.Linear(1, 1, bias=False))
    now = drift(average, range(1100))
    stored = copy.deepcopy((average, average.state_dict()))
    torch.save((*stored, now, drift(average, range(1100, 1200))), folder / "defaults.pt")


def write_meta(folder):
    layer = normparam.spectral_norm(nn.Linear(3, 3, device="meta"), target="current")
    torch.save(layer, folder / "meta.pt")


def write(folder):
    folder.mkdir(parents=True)
    torch.save(public_callables(), folder / "names.pt")
    write_defaults(folder)
    write_meta(folder)
    model, x = net(), torch.ones(2, 10)
    model.norm = functools.partial(normparam.spectral_norm, n_power_iterations=2)
    report = normparam.audit(nn.Sequential(net(), faulty()), x)
    entries = normparam.checkpoints.detect(model.state_dict())
    torch.save((model, report, str(report), entries), folder / "results.pt")
    if hasattr(normparam, "NormMonitor"):
        model = nn.Sequential(nn.Linear(40, 30))
        monitor = normparam.NormMonitor(model)
        torch.save((model, monitor, monitor.state_dict()), folder / "monitor.pt")
    lightning = importlib.import_module("normparam.lightning")
    callback = lightning.ModelAverageCallback(0.5, 0, submodule="net")
    live = lightning.ModelAverageCallback(0.8, 1, submodule="net", evaluate_average=False)
    torch.save((*averaged(callback), live), folder / "lightning.pt")
    if importlib.util.find_spec("normparam.transformers"):
        make = importlib.import_module("normparam.transformers").ModelAverageCallback
        callbacks = {each: make(0.7, evaluate_average=each) for each in (True, False)}
        torch.save(callbacks, folder / "transformers.pt")


if __name__ == "__main__":
    write(FOLDER / normparam.__version__)
