"""The averaged models that users are handed: ordinary copies, kept equal to the stack."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.fused import flat
from normparam._torch.modules import (
    TransientHook,
    buffers_of,
    call_hooks_of,
    children_of,
    parameters_of,
)
from normparam._torch.runtime import is_capturing
from normparam._torch.wrappers import local
from normparam.averaging.attributes import AttributeSync, Structure, has_own_modes, override
from normparam.averaging.tracked import Tracked
from normparam.averaging.tracker import Tracker, outside_autograd
from normparam.averaging.update import Mirrors
from normparam.averaging.writing import write
from normparam.weights.changes import ChangeDetector
from normparam.weights.computed import computed_in
from normparam.weights.copying import independent_copy
from normparam.weights.naming import layers_of


def is_editable(tracked: Tracked) -> bool:
    """A quantizer's range is, like a cache, the live model's, though any forward pass moves it."""
    raw = local(tracked.identity).data
    is_range = tracked.policy == "live" and hasattr(tracked.layer, "calculate_qparams")
    return tracked.is_dense and type(raw) is Tensor and not raw.is_meta and not is_range


def merged_in(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that have added an adapter to their weight, which the average would then add again."""
    return [layer for layer in layers if getattr(layer, "merged", None) is True]


def keep(tracker: Tracker, index: int, edits: Mapping[Tracked, tuple[Tensor, Tensor]]) -> set[str]:
    """Keep the entries that differ between each tensor's old and new values, all or nothing.

    Returns the names of the tensors that have any.
    """
    changes = {}
    for tracked, (old, new) in edits.items():
        if new.shape != old.shape and tracked.policy != "live":  # a layer may regrow its mask
            raise ValueError(
                f"{tracked.name} was given the shape {tuple(new.shape)}, and the average has "
                f"{tuple(old.shape)}. Change values only."
            )
        old = old.to(new) if new.shape == old.shape else new
        changed = (new != old) & ~(new.isnan() & old.isnan())
        if tracker.inventory.on_any_rank(changed.any().float()):
            # An entry that was left alone keeps the precision that the model lacks.
            own = tracker.value(tracked, index, cast=False)
            changes[tracked] = torch.where(changed.to(own.device), new.to(own), own)
    tracker.edit(changes, index, "The edited model")
    return {tracked.name for tracked in changes}


def is_rounding(new: Tensor, old: Tensor) -> bool:
    """Whether it is only what a merge and an unmerge leave, as loralib's `eval` and `train` do."""
    if new.shape != old.shape or not new.is_floating_point():
        return False
    return bool((new - old).norm() <= 4 * torch.finfo(new.dtype).eps * old.norm())


def check_takes_edit(tracker: Tracker, index: int, weight: Tracked) -> None:
    clock = tracker.clock
    if not weight.raw().requires_grad:
        raise ValueError(
            f"{weight.name} is frozen. To change it, use `with average.editing() as model:`."
        )
    if clock.kept(tracker.options, clock.updates + 1)[index] == 0:
        raise ValueError(
            f"The next update would replace {weight.name} with the live weight. To go on from a "
            "saved average, call load_average(state_dict, num_updates=...)."
        )


def _frozen(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():  # a scripted model refuses to do it
        parameter.requires_grad_(False)
    return model


def _outline(layers: Mapping[str, nn.Module]) -> list[int]:
    """Changes when a layer is replaced, added or removed."""
    return [id(child) for layer in layers.values() for child in children_of(layer).values()]


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_inference()


class Copy:
    """One averaged model, held weakly and part by part: a user may keep only a layer of it.

    An update must not overwrite an edit, and to read a large tensor for one would cost a third
    more. So such a tensor is a mirror: the update blends it as it does its row, which carries any
    edit along, and the two are compared only when the average is next used.
    """

    def __init__(self, tracker: Tracker, index: int, model: nn.Module) -> None:
        self.index, self.model = index, weakref.ref(model)
        self._layers: dict[str, list[weakref.ref[nn.Module]]] = {}
        self.mirrors: dict[Tracked, Tensor] = {}
        self._baseline = ChangeDetector({}, {})
        self._take(tracker, model)

    def _take(self, tracker: Tracker, model: nn.Module) -> None:
        layers = dict(layers_of(model, repeats=True, insides=True))
        for path, layer in layers.items():
            self._layers[path] = [weakref.ref(layer), *self._layers.get(path, ())]
        # The tables outlive the layers, so that an edit is not lost with the model.
        self._slots: dict[str, tuple[Any, str]] = {}
        for name in tracker.inventory.by_name:
            path, _, attribute = name.rpartition(".")
            table = parameters_of(layers[path])
            self._slots[name] = table if attribute in table else buffers_of(layers[path]), attribute
        tensors = tracker.inventory.by_name.items()
        self._watched = [(name, self._slots[name]) for name, t in tensors if is_editable(t)]
        self._layers_alive = len(layers)
        self._mirrors_wanted: bool | None = None
        self._inherited = {key for m in layers.values() for t in call_hooks_of(m) for key in t}
        self._structure, self._outline = Structure(tracker), _outline(layers)
        self._own_modes = any(map(has_own_modes, layers.values()))
        self._hooked = [path for path, layer in layers.items() if computed_in(layer, pruned=True)]
        self._attributes = AttributeSync(tracker, layers)

    def _tensors(self) -> dict[str, Tensor]:
        slots = self._slots.items()
        return {name: t for name, (table, key) in slots if (t := table.get(key)) is not None}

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
        for name, old in self._tensors().items():
            path, _, attribute = name.rpartition(".")
            table = parameters_of(layers[path]) if path in layers else {}
            new = table.get(attribute)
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

    @contextlib.contextmanager
    def _in_train_mode(self) -> Iterator[None]:
        """A layer with its own `train` may merge or cache weights in eval mode."""
        root = self.model() if self._own_modes else None
        if root is None:
            yield
            return
        modes = {layer: layer.training for layer in root.modules()}
        root.train()
        yield
        root.train(modes[root])
        for layer, mode in modes.items():
            layer.training = mode

    def _write(
        self, chosen: Sequence[Tracked], values: Sequence[Tensor], layers: Sequence[nn.Module]
    ) -> None:
        tensors, pairs = self._tensors(), {}
        for tracked, value in zip(chosen, values, strict=True):
            for name in tracked.names if tracked not in self.mirrors else ():
                if (target := tensors.get(name)) is not None:
                    if not tracked.is_parameter and target.shape != value.shape:
                        target.data = value.to(target, copy=True)  # a quantizer resizes its own
                    pairs[id(target)] = target, value
        write([target for target, _ in pairs.values()], [v for _, v in pairs.values()], layers)

    def is_behind(self, tracker: Tracker) -> bool:
        """Whether the live model has changed in anything but its averaged tensors."""
        return self._structure.has_changed(tracker) or self._attributes.have_changed()

    def fill(self, tracker: Tracker) -> None:
        """Bring whatever is left of the model up to date."""
        new = self._rebuild(tracker) if self._structure.has_changed(tracker) else None
        layers = self._alive()
        # A copy with its own modes is put in the live model's state, and taken on from there.
        merged = self._own_modes and any(
            has_own_modes(layer) and not layer.training for layer in tracker.inventory.modules
        )
        self._attributes.update(tracker, layers)
        if unstored := [each for each in tracker.tensors if merged or each.rows is None]:
            self._write(unstored, [each.value() for each in unstored], [])
        with self._in_train_mode():
            stored = tracker.stored if tracker.started or not merged else []
            hooked = [layers[path] for path in self._hooked if path in layers]
            self._write(stored, tracker.values(self.index) if stored else [], hooked)
        torch.autograd.graph.increment_version(self.mirrors.values())
        override(tracker.attributes[self.index], layers)
        del new  # until here it kept alive the parts that nobody holds

    def _editable(self) -> dict[str, Tensor]:
        return {
            name: t for name, (table, key) in self._watched if (t := table.get(key)) is not None
        }

    def note(self, tracker: Tracker, mirror: bool = False) -> None:
        """What the model holds now is no edit. `mirror` says that an update has just filled it."""
        tensors = self._editable()
        if mirror == self._mirrors_wanted and self._baseline.fits(tensors):
            return self._baseline.note()
        self._mirrors_wanted, self.mirrors, rows = mirror, {}, {}
        for tracked in tracker.mirrorable() if mirror and not self._own_modes else ():
            own, row = tensors.get(tracked.name), tracked.rows[self.index]
            is_one = all(tensors.get(name) is own for name in tracked.names)
            if own is not None and is_one and _form(own) == _form(row):
                self.mirrors[tracked] = flat(own.detach())
                rows.update(dict.fromkeys(tracked.names, row))
        self._baseline = ChangeDetector(tensors, rows)
        return None

    def is_untouched(self, tracker: Tracker, updating: bool) -> bool:
        """Whether there is nothing to keep or let go. An update need not know of the mirrors."""
        layers = self._alive()
        return (
            (not self.mirrors or (updating and not self._structure.has_changed(tracker)))
            and len(layers) == self._layers_alive
            and (self.model() is None or _outline(layers) == self._outline)
            and self._baseline.fits(self._editable())
            and not self._baseline.written()
        )

    def take_edits(self, tracker: Tracker) -> dict[str, Tensor] | None:
        """The tensors that the user has changed; None if layers were. Dropped ones are let go."""
        layers, tensors = self._alive(), self._editable()
        names = self._baseline.changed(tensors)
        with self._in_train_mode() if names else contextlib.nullcontext():
            found = {name: tensors[name].clone() for name in names if name in tensors}
            is_merged = bool(names and merged_in(layers.values()))
        is_reshaped = self.model() is not None and _outline(layers) != self._outline
        if (
            is_merged
            or is_reshaped
            or any(n.rpartition(".")[0] in layers for n in names - {*found})
        ):
            return None
        for name, (table, key) in self._slots.items():
            if name.rpartition(".")[0] not in layers:
                own = {} if table.get(key) is None else {key: table[key]}
                self._slots[name] = weakref.WeakValueDictionary(own), key
        self._watched = [(name, self._slots[name]) for name, _ in self._watched]
        self._layers_alive, self._mirrors_wanted = len(layers), None
        del tensors
        self.note(tracker)
        return found

    def keep(self, tracker: Tracker, found: Mapping[str, Tensor] | None) -> None:
        """Put what `take_edits` found into the average, or raise."""
        if found is None or not found.keys() <= tracker.inventory.by_name.keys():
            raise ValueError("Its layers were changed, as by pruning, fusing or merging.")
        changes = {}
        for name, new in found.items():
            tracked = tracker.inventory.by_name[name]
            old = tracker.value(tracked, self.index, cast=False).to(new)
            if self._own_modes and is_rounding(new, old):
                continue
            if tracked.is_parameter and tracked.rows is not None and not torch.equal(new, old):
                check_takes_edit(tracker, self.index, tracked)
            changes[tracked] = old, new
        keep(tracker, self.index, changes)

    def __bool__(self) -> bool:
        """Whether anything is left of the model."""
        return bool(self._layers_alive or self._tensors())


def fresh_copy(tracker: Tracker, index: int) -> tuple[nn.Module, Copy]:
    """One average as a new model in eval mode, and the copy that could keep it current."""
    tracker.follow()
    with outside_autograd():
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
        tracker.keep_edits = weakref.WeakMethod(self.keep_edits)

    def get(self, index: int) -> nn.Module:
        tracker = self._tracker
        tracker.follow(edits=False)
        for copy in self._copies:
            if copy.index == index and (model := copy.model()) is not None:
                current = tracker.started and not tracker.options.capturable
                if not current or (tracker.is_free and copy.is_behind(tracker)):
                    self.refresh()
                break
        else:
            model, copy = fresh_copy(tracker, index)
            with outside_autograd():
                copy.note(tracker)
            self._copies.append(copy)
            _frozen(model)
            if tracker.options.capturable:  # a replayed update runs no Python
                hook = TransientHook(functools.partial(_if_alive, weakref.WeakMethod(self.refresh)))
                model.register_forward_pre_hook(hook)
                model.register_state_dict_pre_hook(hook)
        self._used[index] = model
        return model

    def keep_edits(self, updating: bool) -> Mirrors:
        """Keep what has been done to the models. Returns the mirrors, for an update to blend."""
        tracker, mirrors = self._tracker, Mirrors()
        if not self._copies or is_capturing():
            return mirrors
        if not all(copy.is_untouched(tracker, updating) for copy in self._copies):
            self._keep_all()
        for copy in self._copies:
            for tracked, mirror in copy.mirrors.items():
                mirrors.setdefault(tracked, []).append((copy.index, mirror))
        return mirrors

    def _keep_all(self) -> None:
        refusal = None
        with outside_autograd():
            for copy, found in [(copy, copy.take_edits(self._tracker)) for copy in self._copies]:
                try:
                    copy.keep(self._tracker, found)
                except (ValueError, RuntimeError) as error:
                    refusal = error
                    self._copies.remove(copy)
        self._copies = list(filter(None, self._copies))
        if refusal is not None:
            raise RuntimeError(
                f"An edit of averaged_model cannot be kept. {refusal} The average is unchanged, "
                "and that model no longer follows it, so this call can be repeated. For a model "
                "to change freely, take copy.deepcopy(average.averaged_model)."
            )

    def refresh(self) -> None:
        """Fill every model that is still held."""
        self._tracker.follow(strict=False)
        if self._tracker.is_free and self._tracker.lost is None:
            self._fill(mirror=False)

    def after_update(self, mirror: bool) -> None:
        """The same, and let go of each model that has not been asked for since the last update."""
        if self._copies:
            tracker, options = self._tracker, self._tracker.options
            # A replay would blend a mirror that has been freed, and a copy overwrite its edit.
            blends = not options.capturable and tracker.clock.updates > tracker.clock.delay(options)
            self._fill(mirror and blends)
        self._used_before, self._used = self._used, {}

    def _fill(self, mirror: bool) -> None:
        for copy in self._copies:
            with outside_autograd():
                copy.fill(self._tracker)
                copy.note(self._tracker, mirror)


def _if_alive(method: Callable[[], Callable[[], None] | None], _: object) -> None:
    if (call := method()) is not None:
        call()
