"""Whole state dicts: rewriting one into another layout, and reading those of averagers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from normparam._torch.lists import lists_of
from normparam._torch.modules import TRANSPOSED, buffers_of, parameters_of
from normparam._torch.stock_norms import hooks_of, is_spectral, is_weight_norm
from normparam.linalg.matrix import on_host
from normparam.linalg.spec import NormSpec
from normparam.linalg.tight import singular_pair
from normparam.weights import layouts, native
from normparam.weights.computed import inputs_in, ours_in
from normparam.weights.layouts import FAR, Entry, Reading, UnknownParametrizationError, read
from normparam.weights.naming import plain_order, resolve

Dims = Mapping[str, int]


def dim_for(name: str, model: nn.Module | None, dims: Dims | None) -> int | None:
    """The axis that the user or the model gives for the tensor `name`, if either does."""
    for pattern, dim in (dims or {}).items():
        if pattern == name or fnmatchcase(name, pattern):
            return dim
    if model is None:
        return None
    place = resolve(model, name)
    if "." in place.name:
        return None
    known: list[Any] = [hooks_of(place.layer).get(place.name)]
    if known[0] is not None and not (is_spectral(known[0]) or is_weight_norm(known[0])):
        raise UnknownParametrizationError(name)
    known += lists_of(place.layer).get(place.name, ())
    for norm in known:
        if is_spectral(norm):
            return int(getattr(norm, "dim", 0))
    if known[1:] and not (ours_in(lists_of(place.layer)[place.name]) or is_weight_norm(known[1])):
        raise UnknownParametrizationError(name)
    return int(isinstance(place.layer, TRANSPOSED))


def _parts_in(model: nn.Module, keys: Iterable[str]) -> dict[str, bool]:
    """For each key that the model has as a tensor, whether it only serves to compute another."""
    places = ((key, resolve(model, key)) for key in keys if isinstance(key, str))
    return {
        key: at.name in inputs_in(at.layer)
        for key, at in places
        if at.name in parameters_of(at.layer) or at.name in buffers_of(at.layer)
    }


def _rewrite(
    state: Mapping[str, Any],
    model: nn.Module | None,
    dims: Dims | None,
    write: Callable[[Entry, Reading], dict[str, Tensor]],
) -> Iterator[tuple[str, Any]]:
    """`state` with each entry's keys replaced, in place and in order, by what `write` gives."""
    if not isinstance(state, Mapping):
        raise TypeError(f"Expected a state dict, not a {type(state).__name__}. Pass .state_dict().")
    entries = layouts.entries_of(state, {} if model is None else _parts_in(model, state))
    owners = {key: entry for entry in entries for key in entry.keys.values()}
    renamed = {k: v for entry in entries for k, v in layouts.wrapped_siblings(entry, state).items()}
    written: set[str] = set()
    done = set()
    for key, value in state.items():
        entry = owners.get(key)
        if entry is None:
            new = {renamed.get(key, key): value}
        elif id(entry) in done:
            continue
        else:
            done.add(id(entry))
            new = write(entry, read(entry, state, dim_for(entry.name, model, dims)))
        if clash := next((name for name in new if name in written), None):
            raise ValueError(
                f"The state dict has {clash} both plain and normalized, so it is unclear which "
                "the layer applied. Delete the keys that are left over."
            )
        written.update(new)
        yield from new.items()


def folded_items(
    state: Mapping[str, Any], model: nn.Module | None, dims: Dims | None
) -> Iterator[tuple[str, Any]]:
    """The items of `fold_state_dict`, made one at a time."""
    return _rewrite(state, model, dims, lambda entry, reading: {entry.name: reading.applied()})


def fold_state_dict(
    state_dict: Mapping[str, Any], model: nn.Module | None = None, *, dims: Dims | None = None
) -> dict[str, Any]:
    """A state dict for plain layers, holding the weights that the saved layers applied in eval.

    The stored norm estimates are used, not the true norms: they are part of the trained function.

    Args:
        state_dict: in any layout that `detect` knows. It is not changed.
        model: the model, plain or not. It settles each layer's axis, which no other layout stores.
            Keys that it has as ordinary tensors stay as they are.
        dims: the same by hand, as {name or glob: axis}.

    >>> list(fold_state_dict(nn.utils.spectral_norm(nn.Linear(2, 2)).state_dict()))
    ['weight', 'bias']
    """
    folded, places = dict(folded_items(state_dict, model, dims)), dict[str, list[str]]()
    for key in folded:  # a layer's own tensors come before those of the layers inside it
        parts = key.split(".")
        for end in range(len(parts)):
            places.setdefault(".".join([*parts[:end], ""]), [])
        places[key[: key.rfind(".") + 1]].append(parts[-1])
    for prefix, names in places.items():
        if new := [name for name in names if prefix + name not in state_dict]:
            names[:] = plain_order(names, new)
    if folded.keys() == state_dict.keys():
        return folded
    return {p + name: folded[p + name] for p, names in places.items() for name in names}


def _list_prefix(name: str) -> str:
    layer, dot, tensor = name.rpartition(".")
    return f"{layer}{dot}parametrizations.{tensor}."


def convert_state_dict(
    state_dict: Mapping[str, Any], model: nn.Module | None = None, *, dims: Dims | None = None
) -> dict[str, Any]:
    """The state dict of the same model under `SN()`, with the same eval outputs.

    Raw weights are kept, so training can go on. Weight norm and scaled weights are folded.
    `load_state_dict` does all this by itself; this is for converting files. The arguments are
    those of `fold_state_dict`.
    """

    def write(entry: Entry, reading: Reading) -> dict[str, Tensor]:
        if entry.layout == layouts.NATIVE.name:
            return {key: state_dict[key] for key in entry.keys.values()}
        if reading.sigma is None:
            return {entry.name: reading.applied()}
        transposed = model is not None and isinstance(resolve(model, entry.name).layer, TRANSPOSED)
        spec, raw = NormSpec(1 if transposed else reading.dim), reading.raw
        raw = -raw if reading.sigma < 0 else raw
        state = spec.converged(raw, 8)
        factor = spec.factor(raw, spec.sigma(raw, state.vectors), 1.0, None)
        held = factor * abs(reading.sigma)
        is_near = 1 / FAR <= float(held) <= FAR  # else the norm that it applied is its target
        own = state._replace(correction=held if is_near else state.correction)._asdict()
        own["target"] = state.correction if is_near else 1 / held
        own[native.SETTINGS_KEY] = native.encode(native.Settings(1, spec))
        prefix = _list_prefix(entry.name)
        return {f"{prefix}original": raw, **{f"{prefix}0.{k}": v for k, v in own.items()}}

    return dict(_rewrite(state_dict, model, dims, write))


def to_torch_layout(
    state_dict: Mapping[str, Any],
    model: nn.Module | None = None,
    *,
    dims: Dims | None = None,
    style: Literal["parametrization", "hook"] = "parametrization",
) -> dict[str, Any]:
    """The state dict for one of torch's two spectral norms, with the same eval outputs.

    torch has no target but 1. Any other is folded into the stored vectors, where it lasts until
    the first forward in train mode.

    Args:
        state_dict: as for `fold_state_dict`, and so are `model` and `dims`.
        style: "parametrization" for `nn.utils.parametrizations.spectral_norm`, or "hook" for
            `nn.utils.spectral_norm`.
    """
    if style not in ("parametrization", "hook"):
        raise ValueError(f'style={style!r} is not known. Pass "parametrization" or "hook".')

    def write(entry: Entry, reading: Reading) -> dict[str, Tensor]:
        raw, sigma = reading.raw, reading.sigma
        if sigma is None:
            return {entry.name: reading.applied()}
        keys = [f"{entry.name}_{part}" for part in ("orig", "u", "v")]
        if style == "parametrization":
            keys = [_list_prefix(entry.name) + part for part in ("original", "0._u", "0._v")]
            if raw.ndim == 1:
                if abs(float(on_host(raw).norm()) / sigma - 1) > 1e-3:
                    raise ValueError(
                        f"{entry.name} is a vector, which torch can only normalize to length 1. "
                        "Use fold_state_dict."
                    )
                return {keys[0]: raw}
        u, v, norm = singular_pair(
            raw, int(reading.conv.transposed) if reading.conv else reading.dim
        )
        u = u * (sigma / norm) if norm else u
        return dict(zip(keys, (raw, u.to(raw), v.to(raw)), strict=True))

    return dict(_rewrite(state_dict, model, dims, write))


STACK, COUNTER = "averages", "num_updates_tracked"
SHADOWS = "shadow_params"
# Each other averager's counter, the prefix of its average, and that of its live model.
_FOREIGN = (
    ("n_averaged", "module.", None),
    ("step", "ema_model.", "online_model."),
    (COUNTER, "averaged_model.", "module."),
)


def under(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


class Foreign(NamedTuple):
    """Where another averager's state dict has its parts."""

    counter: str | None
    average: str | None
    """The prefix of its keys. None for diffusers and torch_ema, which keep a list of `SHADOWS`."""
    live: str | None = None


def foreign(state: Mapping[Any, Any]) -> Foreign | None:
    """The parts of `state`, if it is another averager's."""
    if isinstance(state.get(SHADOWS), list | tuple):
        counters = (key for key in ("optimization_step", "num_updates") if key in state)
        return Foreign(next((key for key in counters if state[key] is not None), None), None)
    for counter, average, live in _FOREIGN:
        if counter in state and any(str(key).startswith(average) for key in state):
            return Foreign(counter, average, live)
    return None


def without_used_scales(state: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """Drop the `weight_scale` and `bias_scale` that imaginaire leaves beside a folded weight."""

    def is_left_over(key: str) -> bool:
        layer = key.removesuffix("weight_scale").removesuffix("bias_scale")
        weight = state.get(f"{layer}weight") if layer != key else None
        # Beside integers or float8, a scale is a quantizer's.
        return weight is not None and weight.is_floating_point() and weight.itemsize > 1

    return {key: value for key, value in state.items() if key in keep or not is_left_over(key)}
