"""Loading other layouts, and plain weights, into a layer that carries our parametrizations."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.lists import lists_of, members_of, originals_of
from normparam._torch.modules import Load, children_of
from normparam._torch.wrappers import whole
from normparam.linalg.spec import NormSpec
from normparam.spectral.base import STORED_SIGMA_KEY, Parametrization, StoredSigma, ours_in
from normparam.weights import layouts, native
from normparam.weights.layouts import Reading, gains, read


def _rewrite(load: Load, name: str, plist: ParametrizationList, reading: Reading) -> None:
    """Put the keys that make `plist` apply the weight of `reading` into the state dict.

    If it cannot, the list's own are put there, and the load will raise.
    """
    members, prefix = ours_in(plist), f"{load.prefix}parametrizations.{name}."
    actions = [member.stored_action() for member in members]
    norm = next((at for at, action in enumerate(actions) if isinstance(action, NormSpec)), None)
    raw = reading.applied() if norm is None else reading.raw
    after = 1.0 if norm is None else gains(actions[norm:])
    # A plain weight is the list's output, and a normalized one is its norm's input.
    gain = gains(actions) if reading.sigma is None else gains(actions) / after
    keys: dict[str, object] = {}
    if norm is not None:
        sigma = None if reading.sigma is None else reading.sigma * after
        if sigma is not None and sigma < 0:  # torch's estimate can be, and ours cannot
            raw, sigma = -raw, -sigma
        if sigma and sigma < 1 and getattr(members[norm], "clip", False):  # it never scales up
            raw, sigma = raw / sigma, 1.0
        keys[f"{norm}.{STORED_SIGMA_KEY}"] = stored_sigma = StoredSigma(sigma)
        given = raw if reading.sigma else raw / after
        fits = raw.shape == originals_of(plist)[-1].shape
        if fits and (
            refusal := members[norm].refusal(load.prefix + name, whole(given), stored_sigma)
        ):
            load.errors.append(refusal)
            return load.state.update(plist.state_dict(prefix=prefix))
    keys["original"] = raw if gain == 1 else raw / gain
    keys |= {
        f"{at}.{native.SETTINGS_KEY}": each.get_extra_state() for at, each in enumerate(members)
    }
    return load.state.update({prefix + key: value for key, value in keys.items()})


def load_layer(layer: nn.Module, load: Load) -> None:
    """Translate the layer's keys into ours where they are in another layout, then load."""
    # The root module is shown the whole state dict; the rest is its children's.
    others = tuple(f"{load.prefix}{child}." for child in children_of(layer))
    own = f"{load.prefix}parametrizations."
    state = {k: v for k, v in load.state.items() if k.startswith(own) or not k.startswith(others)}
    entries = {entry.name: entry for entry in layouts.detect(state)}
    for name, plist in lists_of(layer).items():
        if not all(isinstance(member, Parametrization) for member in members_of(plist)):
            continue
        key = load.prefix + name
        entry = entries.get(key)
        if entry is None and isinstance(state.get(key), Tensor):
            _rewrite(load, name, plist, Reading(load.state.pop(key)))
        elif entry is not None and entry.layout not in (layouts.NATIVE.name, layouts.UNKNOWN.name):
            specs = [
                a for member in ours_in(plist) if isinstance(a := member.stored_action(), NormSpec)
            ]
            dim = None
            if specs:
                dim = specs[0].dim if specs[0].conv is None else int(specs[0].conv.transposed)
            try:
                reading = read(entry, state, dim)
            except ValueError as error:
                load.errors.append(str(error))
                continue
            for old, new in layouts.wrapped_siblings(entry, state).items():
                load.state[new] = load.state.pop(old)
            for old in entry.keys.values():
                del load.state[old]
            _rewrite(load, name, plist, reading)
    # imaginaire scales the bias too, which here is a plain parameter.
    for key, entry in entries.items():
        name = key.removeprefix(load.prefix)
        if entry.layout == layouts.SCALED.name and name in dict(
            layer.named_parameters(recurse=False)
        ):
            load.state[key] = read(entry, state).applied()
            for old in entry.keys.values():
                del load.state[old]
    load.proceed()
