"""The one writer of averages into a model, for a while or for good."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from normparam._torch.fused import copy_all
from normparam._torch.modules import buffers_of
from normparam._torch.runtime import map_leaves, shift_versions
from normparam._torch.wrappers import is_sharded, local
from normparam._undo import Undo
from normparam.averaging.attributes import caches_of, override
from normparam.averaging.tracked import Inventory, Tracked, reshard
from normparam.averaging.tracker import Tracker
from normparam.linalg.matrix import autocast_off
from normparam.spectral.norm import Norm
from normparam.weights.computed import bypass, refit_all, refresh_all
from normparam.weights.copying import attributes_of, skeleton
from normparam.weights.naming import layers_of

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
        each.keep_norm(retarget)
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


def _backward_only_inside(sharded: Sequence[nn.Module], undo: Undo) -> None:
    """FSDP2 gathers its weights again for backward, where no version shows that they changed."""
    is_open = [True]

    def check(_: Tensor) -> None:
        if not is_open:
            raise RuntimeError(
                "This forward pass ran inside swapped(), and its weights are gone. Call backward "
                "inside the block, or run the forward pass under torch.no_grad()."
            )

    def mark(leaf: object) -> None:
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(check)

    def after_forward(module: nn.Module, inputs: object, output: object) -> None:
        map_leaves(mark, output)

    undo.add(is_open.clear)
    for module in sharded:
        undo.add(module.register_forward_hook(after_forward).remove)


def _swap_in(tracker: Tracker, index: int, undo: Undo) -> None:
    users = collections.Counter(id(each.identity) for each in tracker.tensors)
    values = {
        each: tracker.value(each, index, cast=False)
        for each in (tracker.tensors if tracker.started else ())
        if each.rows is not None or (each.computed and users[id(each.identity)] > 1)
    }
    modules, options = tracker.inventory.modules, tracker.options
    tracker.block("swapped()", undo)
    shift_versions(preserve(undo, modules, values, options.device), undo)
    override(tracker.attributes[index], dict(layers_of(tracker.model, insides=True)), undo)
    _backward_only_inside(tracker.inventory.fsdp, undo)
    written: dict[Tracked | Tensor, Tensor] = {}
    bypassed = []
    for each, value in values.items():
        alone = users[id(each.identity)] == 1
        # A sharded weight carries its own average, so that nothing is gathered.
        carries = each.sharded is not None and alone and len(each.raws()) == 1
        if each.computed is None or carries:
            written[memory_of(each.raw())] = value
        elif alone and each.sharded is None and each.computed.writes_in_place():
            written[each] = value  # for a CUDA graph's replay
        if each.computed:
            applied = None if carries else each.placed(value.to(each.device, each.dtype))
            bypassed.append((each.computed, applied))
    write([*written], [*written.values()], modules, "none" if options.folded else "afresh")
    with torch.no_grad():
        for computed, applied in bypassed:
            bypass(computed, applied, undo)


@contextlib.contextmanager
def swapped(tracker: Tracker, index: int) -> Iterator[None]:
    """Make the live model apply one average, then restore its weights and buffers exactly."""
    tracker.require_current()
    with Undo() as undo:
        _swap_in(tracker, index, undo)
        yield


class OpenSwap:
    """A swap that a callback opens at one event, and closes at another."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._undo = tracker, contextlib.ExitStack()
        self.index: int | None = None
        """Which average the model applies. None stands for its own weights."""

    def set(self, index: int | None) -> None:
        if index != self.index:
            self.index = None
            self._undo.close()
            if index is not None:
                self._undo.enter_context(swapped(self._tracker, index))
            self.index = index

    @contextlib.contextmanager
    def kept(self, index: int | None) -> Iterator[None]:
        """Set inside the block, and afterwards as it was."""
        before = self.index
        self.set(index)
        try:
            yield
        finally:
            self.set(before)


def _write_stored(tracker: Tracker, index: int, own: Inventory, retarget: bool = True) -> None:
    """Into the live model's tensors, or a copy's."""
    if tracker.started:
        targets = [own.by_name[each.name] for each in tracker.stored]
        write(targets, tracker.values(index), own.modules, retarget=retarget)


def copy_to_model(tracker: Tracker, index: int, retarget: bool = False) -> None:
    """Overwrite the live model, so that training goes on from the average."""
    tracker.require_current()
    with Undo() as undo:
        if any(each.computed for each in tracker.stored):  # nothing else can refuse a value
            preserve(undo, tracker.inventory.modules, tracker.stored, tracker.options.device)
        _write_stored(tracker, index, tracker.inventory, retarget)
        undo.cancel()
    override(tracker.attributes[index], dict(layers_of(tracker.model, insides=True)))


@contextlib.contextmanager
def _borrowed(tracker: Tracker, block: str, new_memory: bool = False) -> Iterator[nn.Module]:
    tracker.require_current()
    with Undo() as undo:
        tracker.block(block, undo)
        modules, device = tracker.inventory.modules, tracker.options.device
        preserve(undo, modules, tracker.stored, device, new_memory)
        yield tracker.model


def scratch_model(tracker: Tracker) -> contextlib.AbstractContextManager[nn.Module]:
    """A model like the live one, whose tensors may be overwritten.

    It is a copy, which a thread that serves the live model cannot see. A sharded model cannot be
    copied, so that is used itself, and restored afterwards.
    """
    tracker.require_current()
    if tracker.inventory.fsdp:
        return _borrowed(tracker, "averaged_state_dict()")
    return contextlib.nullcontext(skeleton(tracker.model))


@contextlib.contextmanager
def as_live(tracker: Tracker, index: int) -> Iterator[nn.Module]:
    """A `scratch_model` whose own state dict gives one average's outputs."""
    with scratch_model(tracker) as model:
        _write_stored(tracker, index, Inventory(model, tracker.options.folded))
        yield model


@contextlib.contextmanager
def for_saving(tracker: Tracker, index: int, new_memory: bool) -> Iterator[None]:
    """The same of the live model. In `new_memory`, a state dict stays the average afterwards."""
    with _borrowed(tracker, "a callback's save", new_memory):
        try:
            _write_stored(tracker, index, tracker.inventory)
        except (TypeError, ValueError) as error:
            raise type(error)(f"ModelAverageCallback cannot save the average. {error}") from None
        yield
