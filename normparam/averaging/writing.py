"""The one writer of averages into a model, and the undoing of a write."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from normparam._torch.fused import copy_all
from normparam._torch.modules import buffers_of
from normparam._torch.wrappers import is_sharded, local
from normparam._undo import Undo
from normparam.averaging.attributes import caches_of
from normparam.averaging.tracked import Tracked, reshard
from normparam.linalg.matrix import autocast_off
from normparam.spectral.norm import Norm
from normparam.weights.computed import refit_all, refresh_all
from normparam.weights.copying import attributes_of

Fit = Literal["afresh", "step", "none"]
"""How spectral norms are fitted to what was written: solved and checked, by one step, or not."""
_FIX = (
    "averaged_model, swapped() and the plain layout, for normparam.fold(model), give the exact "
    "average. To average the raw weights, pass remove_wn_wrapper=False."
)


@autocast_off()
@torch.no_grad()
def write(
    targets: Sequence[Tracked | Tensor],
    values: Sequence[Tensor],
    layers: Sequence[nn.Module],
    fit: Fit = "afresh",
    retarget: bool = True,
) -> None:
    """Make a model apply `values`, or raise. To be left unchanged then, `preserve` it first.

    Args:
        targets: the model's own tensors; for this rank's part of each, there is a value.
        values: of any dtype, on any device.
        layers: those that compute a weight from what is written.
        fit: see `Fit`.
        retarget: a certified norm may take the value's bound as its target.
    """
    plain, sources, computed = [], [], []
    for own, value in zip(targets, values, strict=True):
        if isinstance(own, Tensor) or own.computed is None:
            plain.append(own if isinstance(own, Tensor) else own.part())
            sources.append(value)
        elif reason := own.computed.unwritable():
            raise TypeError(f"{own.name} {reason}, so the average cannot be assigned to it. {_FIX}")
        else:
            computed.append((own.name, own.computed, own.placed(value.to(own.device, own.dtype))))
    for _, each, value in computed:
        each.write(value)
    with torch.inference_mode():  # the model may have been cast in it
        copy_all(plain, sources)  # last, so that it wins where it is a computed weight's raw one
    if fit == "afresh":
        refit_all(layers)
    norms = [m for _, each, _ in computed for m in each.steps() if isinstance(m, Norm)]
    if fit == "step" and norms:
        Norm.advance_all(norms, "written")
    for _, each, _ in computed:
        each.hold(retarget)
    refresh_all(layers)
    torch.clear_autocast_cache()  # which holds casts of the old weights
    for name, each, value in computed if fit == "afresh" else ():
        if each.applies(value):
            continue
        cause = "its parametrization or a tie cannot produce that weight."
        if not retarget and any(isinstance(m, Norm) and not m.tracks for m in each.steps()):
            cause = (
                "its certified norm would rescale it. To lower the target instead, call "
                'model.load_state_dict(average.averaged_state_dict(layout="live")).'
            )
        raise ValueError(f"{name} cannot take its average, because {cause} {_FIX}")


def memory_of(tensor: Tensor) -> Tensor:
    """Through `.data`: a value that is put back exactly leaves a graph that saved it valid."""
    return local(tensor).data


def _restore(tensor: Tensor, memory: Tensor, backup: Tensor) -> None:
    memory.copy_(backup)
    if not is_sharded(tensor):
        tensor.data = memory  # `right_inverse` gives a parameter new memory


def preserve(
    undo: Undo,
    modules: Sequence[nn.Module],
    chosen: Iterable[Tracked],
    device: torch.device | None,
    new_memory: bool = False,
) -> list[Tensor]:
    """Have `undo` restore these modules' buffers and the `chosen` tensors, exactly and in place.

    The backups are kept on `device`, or beside the tensors. With `new_memory`, the tensors are
    given copies to write to instead, unless they are sharded. Returns the tensors.
    """
    undo.add(torch.clear_autocast_cache)
    undo.add(refresh_all, modules)
    tensors = [tensor for each in chosen for tensor in (*each.raws(), *each.parameters())]
    for module in modules:
        tensors += buffers_of(module).values()
        undo.add(buffers_of(module).update, dict(buffers_of(module)))
        if caches_of(module):  # a cache's bookkeeping, such as its length, goes back with it
            undo.add(vars(module).update, attributes_of(module))
    tensors = list({id(t): t for t in tensors if t is not None and not t.is_meta}.values())
    for tensor in tensors:
        memory = memory_of(tensor)
        if new_memory and not is_sharded(tensor):
            undo.add(setattr, tensor, "data", memory)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = memory.clone()
        else:
            undo.add(_restore, tensor, memory, memory.to(device or memory.device, copy=True))
    undo.add(reshard, modules)  # FSDP2 holds copies of the weights that are about to change
    return tensors
