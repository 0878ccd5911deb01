"""The averaged models that users are handed: ordinary copies, kept equal to the stack."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.hooks import Transient, after_load
from normparam._torch.modules import buffers_of, call_hooks_of, parameters_of
from normparam._torch.runtime import is_capturing, version_of
from normparam.averaging.attributes import AttributeSync, Structure, has_own_modes, override
from normparam.averaging.clock import Verdict
from normparam.averaging.tracked import Tracked
from normparam.averaging.tracker import Tracker
from normparam.averaging.writing import write
from normparam.linalg.matrix import autocast_off
from normparam.weights.computed import computed_in
from normparam.weights.copying import independent_copy, warn_if_pretrained
from normparam.weights.naming import layers_of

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


class _WriteWatch:
    """Notices a write to some tensors, by their versions and by a few entries of each.

    The entries are there because a write through `.data` changes no version.
    """

    def __init__(self) -> None:
        self._refs: list[weakref.ref[Tensor]] = []
        self._addresses: list[int] = []
        self._samples: list[Tensor] = []
        self._seen: tuple[list[int], Tensor] | None = None

    def _look(self, tensors: list[Tensor]) -> tuple[list[int], Tensor]:
        return list(map(version_of, tensors)), torch.cat(self._samples).nan_to_num()

    def start(self, tensors: list[Tensor]) -> None:
        if list(map(Tensor.data_ptr, tensors)) != self._addresses:
            self._addresses = list(map(Tensor.data_ptr, tensors))
            floats = [t.data for t in tensors if t.is_floating_point() and t.numel()]
            self._samples = [
                t.as_strided((min(_SAMPLE, t.numel()),), (1,))
                for t in floats
                if (t.dtype, t.device) == (floats[0].dtype, floats[0].device)
            ]
        self._refs = list(map(weakref.ref, tensors))
        self._seen = self._look(tensors) if self._samples else None

    def forget(self) -> None:
        self._seen = None

    def verdict(self) -> Verdict | None:
        """Whether they have been written since `start`. None if any has gone, or has been cast."""
        tensors = [tensor for ref in self._refs if (tensor := ref()) is not None]
        if self._seen is None or list(map(Tensor.data_ptr, tensors)) != self._addresses:
            return None
        (versions, entries), before = self._look(tensors), self._seen
        return Verdict(
            torch.tensor(True) if versions != before[0] else (entries != before[1]).any()
        )


class Copy:
    """One averaged model, held weakly and part by part: a user may keep only a layer of it."""

    def __init__(self, tracker: Tracker, index: int, model: nn.Module) -> None:
        self.index, self.model = index, weakref.ref(model)
        self._layers: dict[str, list[weakref.ref[nn.Module]]] = {}
        self._watch = _WriteWatch()
        self._take(tracker, model)

    def _take(self, tracker: Tracker, model: nn.Module) -> None:
        layers = dict(layers_of(model, repeats=True, insides=True))
        for path, layer in layers.items():
            self._layers[path] = [weakref.ref(layer), *self._layers.get(path, ())]
        self._tensors = {
            name: weakref.ref(getattr(layers[path], attribute))
            for each in tracker.tensors
            for name in each.names
            for path, _, attribute in [name.rpartition(".")]
        }
        self._inherited = {key for m in layers.values() for t in call_hooks_of(m) for key in t}
        self._structure = Structure(tracker)
        self._own_modes = any(map(has_own_modes, layers.values()))
        self._hooked = [path for path, layer in layers.items() if computed_in(layer, pruned=True)]
        self._places = {
            name: name.rpartition(".")[::2] for each in tracker.tensors for name in each.names
        }
        self._attributes = AttributeSync(tracker, layers)

    def _alive(self) -> dict[str, nn.Module]:
        found = {}
        for path, refs in self._layers.items():
            while refs and refs[0]() is None:
                del refs[0]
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
            for held in [each() for each in self._layers[path]]:
                if held is not None:
                    object.__setattr__(held, "__class__", type(layer))
                    object.__setattr__(held, "__dict__", vars(layer))
        self._take(tracker, model)
        self._inherited = inherited
        return model

    def _target(self, name: str, layers: dict[str, nn.Module]) -> Tensor | None:
        path, attribute = self._places[name]
        if (layer := layers.get(path)) is None:
            return self._tensors[name]()
        found: Tensor | None = parameters_of(layer).get(attribute)
        return buffers_of(layer).get(attribute) if found is None else found

    def _copy(
        self, chosen: Sequence[Tracked], values: Sequence[Tensor], layers: dict[str, nn.Module]
    ) -> list[Tensor]:
        pairs: dict[int, tuple[Tensor, Tensor]] = {}
        for tracked, value in zip(chosen, values, strict=True):
            for name in tracked.names:
                if (target := self._target(name, layers)) is not None:
                    if not tracked.is_parameter and target.shape != value.shape:
                        target.data = value.to(target, copy=True)  # a quantizer resizes its own
                    pairs[id(target)] = target, value
        targets = [target for target, _ in pairs.values()]
        hooked = [layers[path] for path in self._hooked if path in layers]
        write(targets, [value for _, value in pairs.values()], hooked)
        return targets

    def is_behind(self, tracker: Tracker) -> bool:
        """Whether the live model has changed in anything but its averaged tensors."""
        return self._structure.has_changed(tracker) or self._attributes.have_changed()

    @autocast_off()
    def fill(self, tracker: Tracker) -> bool:
        """Bring whatever is left of the model up to date, and return whether anything is."""
        layers = self._alive()
        if not layers and all(ref() is None for ref in self._tensors.values()):
            return False
        new = None
        if self._structure.has_changed(tracker):
            new, layers = self._rebuild(tracker), self._alive()
        # A layer with its own `train` may merge or cache weights there. So the copy is put in the
        # live model's state, taken to train mode for the averages, and brought back.
        root = self.model() if self._own_modes else None
        modes = {} if root is None else {layer: layer.training for layer in layers.values()}
        merged = root is not None and any(
            has_own_modes(m) and not m.training for m in tracker.inventory.modules
        )
        self._attributes.update(tracker, layers)
        unstored = [each for each in tracker.tensors if merged or each.rows is None]
        self._copy(unstored, [each.value() for each in unstored], layers)
        if root is not None:
            root.train()
        targets = []
        if tracker.started or not merged:
            targets = self._copy(tracker.stored, tracker.values(self.index), layers)
        if root is not None:
            root.train(modes[root])
            for layer, mode in modes.items():
                layer.training = mode
        override(tracker.attributes[self.index], layers)
        self._watch.start(targets)
        del new  # until here it kept alive the parts that nobody holds
        return True

    @autocast_off()
    def was_written(self) -> Verdict | None:
        """Whether someone else has written to the model since it was filled."""
        return self._watch.verdict()

    def forget_writes(self) -> None:
        self._watch.forget()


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
                    self.refresh(followed=True)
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

    def refresh(self, followed: bool = False) -> None:
        """Fill every model that is still held, and tell of writes that this undoes.

        If the tracker has just `followed` the live model's structure, that is not done again.
        """
        tracker = self._tracker
        if self._copies and tracker.is_free and not followed:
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
