"""The check in `eval()`: one look at a model's norms, whose weights may have been replaced."""

from __future__ import annotations

from torch import nn

from normparam._torch.frames import mode_root_once
from normparam._torch.runtime import is_observed
from normparam.linalg.state import JUMP
from normparam.spectral.base import Parametrization
from normparam.spectral.norm import Norm
from normparam.spectral.sync import loaders, untrained
from normparam.spectral.sync.registry import registry
from normparam.weights.naming import layers_of


def check(module: nn.Module) -> None:
    """Bring every norm of the model whose `train` is reaching `module` up to date.

    The first use looks again, but compiled code has no such use. A shard is left to that, since one
    rank alone may call `eval`.
    """
    if (root := mode_root_once(module)) is None:
        return
    ours = {m: p for p, m in layers_of(root, insides=True) if isinstance(m, Parametrization)}
    loaders.finish_loading(root, ours)
    records = {m: r for m in ours if isinstance(m, Norm) and (r := registry.records.get(m))}
    jobs = {} if is_observed() else untrained.jobs_of(records)
    # A resumed target network takes its small step when the whole run did: at its first use.
    loaded = {norm: jobs.pop(norm) for norm in list(jobs) if records[norm].is_loaded}
    moved = untrained.catch_up(jobs) | untrained.catch_up(loaded, JUMP["other"], owed=False)
    for norm, record in records.items():
        # An EMA may have been lent to the model, and be taken back before `train()`.
        record.displaced, record.is_doubted = norm in moved and not module.training, True
        if (norm in jobs or norm in loaded) and (place := norm.place()):
            untrained.note_own(record, norm, place[0])
