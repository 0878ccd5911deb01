"""Saving a plain copy of a pretrained model so that its own `from_pretrained` opens it.

An architecture may add a parametrization itself, as wav2vec2 does a weight norm, and then looks for
that one's keys. Only building it shows which are its own, and which a user has added.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from normparam.weights.computed import Computed, computed_in
from normparam.weights.members import OwnMember
from normparam.weights.naming import join, layers_of

_FIX = 'Save fold(model, others=False), or an average\'s averaged_state_dict(layout="live").'


def _others_in(model: nn.Module) -> dict[str, Computed]:
    """The computed tensors that are not normparam's alone, by name."""
    return {
        join(path, name): each
        for path, layer in layers_of(model)
        for name, each in computed_in(layer).items()
        if not all(isinstance(step, OwnMember) for step in each.steps())
    }


def _configured(model: nn.Module) -> dict[str, Any]:
    """The outermost parts that transformers or diffusers builds from a config, by key prefix."""
    found: dict[str, Any] = {}
    for path, layer in layers_of(model):
        has_config = hasattr(type(layer), "config_class") or hasattr(type(layer), "from_config")
        if has_config and not f"{path}.".startswith(tuple(found)):
            found[f"{path}." * bool(path)] = layer
    return found


def _built(owner: Any) -> nn.Module:
    cls, config = type(owner), copy.deepcopy(owner.config)
    try:
        with torch.random.fork_rng([]), torch.device("meta"):
            model: nn.Module = getattr(cls, "from_config", cls)(config)
    except TypeError as error:
        raise ValueError(f"{cls.__name__} cannot be built from its config. {_FIX}") from error
    return model


def _restated(name: str, computed: Computed, value: Tensor) -> dict[str, Tensor]:
    """The entries with which a layer that was built without values applies `value`."""
    layer = computed.layer.to_empty(device=value.device).to(value.dtype)
    for tensor in layer.state_dict().values():
        tensor.fill_(1)
    if computed.unwritable() is None:
        computed.write(value)
        computed.refit()
        computed.hold(retarget=True)
    if not computed.applies(value):
        raise ValueError(f"The architecture's parametrization of {name} cannot give it. {_FIX}")
    return {
        name.removesuffix(computed.name) + key: tensor
        for key, tensor in layer.state_dict().items()
        if key in computed.inputs() or key.startswith(f"parametrizations.{computed.name}.")
    }


def save_as_built(model: Any, unknown: str | None, /, *args: Any, **kwargs: Any) -> Any:
    """The class's `save_pretrained`, with the keys that the architecture's own layers have."""
    if unknown is not None:
        raise ValueError(
            f"{unknown} has been folded, and {type(model).__name__} has no config that shows "
            f"whether from_pretrained expects that. {_FIX}"
        )
    wanted = {
        prefix + name: each
        for prefix, owner in _configured(model).items()
        for name, each in _others_in(_built(owner)).items()
    }

    @torch.no_grad()
    def restate(_: nn.Module, state: dict[str, Tensor], *__: Any) -> None:
        for name in wanted.keys() & state.keys():
            state.update(_restated(name, wanted[name], state.pop(name)))

    if kwargs.get("state_dict") is not None:
        kwargs["state_dict"] = dict(kwargs["state_dict"])
        restate(model, kwargs["state_dict"])
    with model.register_state_dict_post_hook(restate):
        return type(model).save_pretrained(model, *args, **kwargs)


def keep_savable(model: nn.Module, plain: nn.Module) -> None:
    """Where folding `model` into `plain` may have changed its keys, see to `save_pretrained`."""
    for (_, owner), (_, twin) in zip(layers_of(model), layers_of(plain), strict=True):
        if hasattr(type(owner), "save_pretrained") and (folded := _others_in(owner)):
            known = tuple(_configured(owner))
            unknown = next((name for name in folded if not name.startswith(known)), None)
            vars(twin)["save_pretrained"] = functools.partial(save_as_built, twin, unknown)
