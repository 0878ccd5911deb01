"""The averaged models that users are handed: ordinary copies, kept equal to the stack."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.hooks import Transient, after_load
from normparam._torch.modules import call_hooks_of, parameters_of
from normparam._torch.runtime import foreach_copy_, is_capturing
from normparam.averaging.core.guard import Verdict
from normparam.averaging.core.records import Record
from normparam.averaging.core.tracker import Tracker
from normparam.averaging.use.attributes import AttributeSync, has_own_modes, structure_of
from normparam.linalg.matrix import autocast_off
from normparam.weights.computed import refit_all, refresh_all
from normparam.weights.copying import independent_copy, warn_if_pretrained
from normparam.weights.naming import layers_of
from normparam.weights.walk import mark

_SAMPLE = 8


def _tell_written(_: object = None) -> None:
    warnings.warn(
        "An averaged model was loaded into, trained or written to, which the next update undoes. "
        "Use load_average(state_dict), or `with average.editing() as model:`.",
        stacklevel=2,
    )


def _frozen(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():  # a scripted model refuses to do it
        parameter.requires_grad_(False)
    return model


class Copy:
    """One averaged model, held weakly and part by part: a user may keep only a layer of it."""

    def __init__(self, tracker: Tracker, index: int, model: nn.Module) -> None:
        self.index, self.model = index, weakref.ref(model)
        self._layers: dict[str, list[weakref.ref[nn.Module]]] = {}
        self._written: tuple[list[object], Tensor] | None = None
        self._watched: list[weakref.ref[Tensor]] = []
        self._take(tracker, model)

    def _take(self, tracker: Tracker, model: nn.Module) -> None:
        layers = dict(layers_of(model, repeats=True, insides=True))
        for path, layer in layers.items():
            self._layers[path] = [weakref.ref(layer), *self._layers.get(path, ())]
        self._tensors = {
            name: weakref.ref(getattr(layers[path], attribute))
            for record in tracker.records
            for name in record.source.names
            for path, _, attribute in [name.rpartition(".")]
        }
        self._inherited = {key for m in layers.values() for t in call_hooks_of(m) for key in t}
        self._structure = structure_of(tracker)
        self._attributes = AttributeSync(tracker, layers)

    def _alive(self) -> dict[str, nn.Module]:
        found = {}
        for path, refs in self._layers.items():
            refs[:] = [ref for ref in refs if ref() is not None]
            if refs and (layer := refs[0]()) is not None:
                found[path] = layer
        return found

    def _rebuild(self, tracker: Tracker) -> nn.Module:
        """The live model's structure has changed. Copy it again, and point the layers that the user
        holds at the new ones.
        """
        model = _frozen(independent_copy(tracker.model, tracker.options.folded)).eval()
        layers = dict(layers_of(model, repeats=True, insides=True))
        self._layers = {path: refs for path, refs in self._layers.items() if path in layers}
        kept: dict[int, Tensor] = {}
        for name, ref in self._tensors.items():
            path, _, attribute = name.rpartition(".")
            table = parameters_of(layers[path]) if path in layers else {}
            old, new = ref(), table.get(attribute)
            if isinstance(old, nn.Parameter) and new is not None and tracker.options.folded:
                if id(new) not in kept and all(old is not other for other in kept.values()):
                    kept[id(new)], old.data = old, new.data
                table[attribute] = kept.get(id(new), new)
        inherited = {key for m in layers.values() for t in call_hooks_of(m) for key in t}
        for path, old_layer in self._alive().items():
            layer = layers[path]
            for old_hooks, hooks in zip(*map(call_hooks_of, (old_layer, layer)), strict=True):
                hooks.update({k: h for k, h in old_hooks.items() if k not in self._inherited})
            layer.training = old_layer.training
            for ref_ in self._layers[path]:
                object.__setattr__(ref_(), "__class__", type(layer))
                object.__setattr__(ref_(), "__dict__", vars(layer))
        self._take(tracker, model)
        self._inherited = inherited
        return model

    def _target(self, name: str, layers: dict[str, nn.Module]) -> Tensor | None:
        path, _, attribute = name.rpartition(".")
        found = getattr(layers[path], attribute, None) if path in layers else self._tensors[name]()
        return found if isinstance(found, Tensor) else None

    def _copy(
        self,
        records: Iterable[Record],
        read: Callable[[Record], Tensor],
        layers: dict[str, nn.Module],
    ) -> list[Tensor]:
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for record in records:
            found = (self._target(name, layers) for name in record.source.names)
            for target in {id(each): each for each in found if each is not None}.values():
                value = read(record)
                if target.shape != value.shape:  # a quantizer resizes its own
                    target.data = value.to(target, copy=True)
                kind = target.dtype, target.device, value.dtype, value.device, value.layout
                targets, values = groups.setdefault(kind, ([], []))
                targets.append(target)
                values.append(value)
        for targets, values in groups.values():
            foreach_copy_(targets, values)
        return [target for targets, _ in groups.values() for target in targets]

    def is_behind(self, tracker: Tracker) -> bool:
        """Whether the live model has changed in anything but its averaged tensors."""
        return self._structure != structure_of(tracker) or self._attributes.have_changed(tracker)

    @autocast_off()
    def fill(self, tracker: Tracker) -> bool:
        """Bring whatever is left of the model up to date, and return whether anything is."""
        if not self._alive() and all(ref() is None for ref in self._tensors.values()):
            return False
        new = self._rebuild(tracker) if self._structure != structure_of(tracker) else None
        layers, root = self._alive(), self.model()
        modes = {layer: layer.training for layer in layers.values()}
        # A layer with its own `train` may merge or cache weights there. So the copy is put in the
        # live model's state, taken to train mode for the averages, and brought back.
        own_modes = root is not None and any(map(has_own_modes, modes))
        merged = own_modes and any(
            has_own_modes(m) and not m.training for m in tracker.model.modules()
        )
        self._attributes.update(tracker, layers)
        unstored = [record for record in tracker.records if merged or record.rows is None]
        self._copy(unstored, lambda record: record.source.value(), layers)
        if root is not None and own_modes:
            training = root.training
            root.train()
        stored = tracker.stored if tracker.started or not merged else []
        targets = self._copy(stored, lambda r: tracker.value(r, self.index, cast=False), layers)
        if not tracker.options.folded:
            refit_all(list(modes))
        refresh_all(modes)
        if root is not None and own_modes:
            root.train(training)
            for layer, mode in modes.items():
                layer.training = mode
        self._attributes.override(tracker.attributes[self.index], layers)
        self._watched = [weakref.ref(target) for target in targets]
        self._written = self._look()
        del new  # until here it kept alive the parts that nobody holds
        return True

    def _look(self) -> tuple[list[object], Tensor] | None:
        """The tensors' versions, and a few entries of each: not every write counts as one."""
        tensors = [t for ref in self._watched if (t := ref()) is not None and t.numel()]
        tensors = [
            t for t in tensors if (t.dtype, t.device) == (tensors[0].dtype, tensors[0].device)
        ]
        if not tensors or not tensors[0].is_floating_point():
            return None
        samples = [t.as_strided((min(_SAMPLE, t.numel()),), (1,)) for t in tensors]
        return [mark(tensor) for tensor in tensors], torch.cat(samples).nan_to_num()

    @autocast_off()
    def was_written(self) -> Verdict | None:
        """Whether someone else has written to the model since it was filled."""
        before, now = self._written, self._written and self._look()
        if before is None or now is None or len(before[0]) != len(now[0]):
            return None
        if (before[1].dtype, before[1].device) != (now[1].dtype, now[1].device):
            return None  # it has been cast
        return Verdict(torch.tensor(True) if before[0] != now[0] else (before[1] != now[1]).any())

    def forget_writes(self, _: object = None) -> None:
        self._written = None


def fresh_copy(tracker: Tracker, index: int) -> tuple[nn.Module, Copy]:
    """One average as a new model in eval mode, and the copy that could keep it current."""
    tracker.follow()
    with torch.inference_mode(False), torch.no_grad():
        model = independent_copy(tracker.model, tracker.options.folded).eval()
        copy = Copy(tracker, index, model)
        copy.fill(tracker)
    return model, copy


class Copies:
    """Copies, not views: a view detaches silently after a cast, a pickle or an RNN's flatten.

    A copy is refreshed on each update for as long as anyone can reach it. We keep it alive only
    while it is in use, so a model that is evaluated now and then costs nothing in between.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._copies: list[Copy] = []
        self._used: dict[int, nn.Module] = {}
        self._used_before: dict[int, nn.Module] = {}
        self._verdicts: list[Verdict] = []

    def get(self, index: int) -> nn.Module:
        tracker = self._tracker
        tracker.follow()
        for copy in self._copies:
            model: Any = copy.model()
            if copy.index == index and model is not None:
                current = tracker.started and not tracker.options.capturable
                if not current or (tracker.is_free and copy.is_behind(tracker)):
                    self.refresh()
                break
        else:
            if tracker.options.folded:
                warn_if_pretrained(tracker.model, 'Save averaged_state_dict(layout="live").')
            model, copy = fresh_copy(tracker, index)
            self._copies.append(copy)
            self._hook(_frozen(model), copy)
        self._used[index] = model
        return self._used[index]

    def _hook(self, model: nn.Module, copy: Copy) -> None:
        def on_load(_: object) -> None:
            copy.forget_writes()
            _tell_written()

        after_load(model, on_load)
        if self._tracker.options.capturable:  # a replayed update runs no Python
            hook = Transient(functools.partial(_if_alive, weakref.WeakMethod(self.refresh)))
            model.register_forward_pre_hook(hook)
            model.register_state_dict_pre_hook(hook)

    def release_idle(self) -> None:
        """Let go of each model that has not been asked for since the last call."""
        self._used_before, self._used = self._used, {}

    def refresh(self) -> None:
        """Fill every model that is still held, and tell of writes that this undoes."""
        tracker = self._tracker
        if self._copies and tracker.is_free:
            tracker.follow(strict=False)
        if not self._copies or tracker.lost is not None or not tracker.is_free:
            return
        with torch.inference_mode(False), torch.no_grad():
            if not is_capturing():
                self._verdicts += filter(None, (copy.was_written() for copy in self._copies))
            self._copies = [copy for copy in self._copies if copy.fill(tracker)]
        arrived = [verdict for verdict in self._verdicts if not is_capturing() and verdict.is_in()]
        self._verdicts = [verdict for verdict in self._verdicts if verdict not in arrived]
        if any(verdict.read()[0] for verdict in arrived):
            _tell_written()


def _if_alive(method: Callable[[], Callable[[], None] | None], _: object) -> None:
    if (call := method()) is not None:
        call()
