"""Independent copies of a model: as it is, or with its computed weights made plain."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normparam._torch import rnn
from normparam._torch.layer_class import base_class
from normparam._torch.lists import lists_of, members_of
from normparam._torch.modules import (
    OWN_FIELDS,
    buffers_of,
    call_hooks_of,
    children_of,
    forget_compilation,
    parameters_of,
    pre_hooks_of,
)
from normparam._torch.wrappers import is_fsdp, unwrap
from normparam.weights.computed import (
    Computed,
    OwnMember,
    computed_in,
    evaluate,
    inputs_in,
    refresh_all,
    up_to_date,
)
from normparam.weights.naming import join, layers_of, plain_order
from normparam.weights.walk import ATOMS, CODE, Translator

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
        computed.keep_norm(retarget=True)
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


M = TypeVar("M", bound=nn.Module)


def _copies_itself(layer: nn.Module) -> bool:
    """As scripted, traced and quantized modules do."""
    return hasattr(base_class(layer), "__deepcopy__")


def attributes_of(layer: nn.Module) -> dict[str, Any]:
    """What the layer holds apart from torch's tables and the tensors that are computed."""
    if isinstance(layer, OwnMember):
        return {}
    table = vars(layer)
    names = table.keys() - OWN_FIELDS
    if isinstance(layer, nn.RNNBase):
        names -= set(rnn.WEIGHT_LIST)
    if pre_hooks_of(layer):
        names -= {*computed_in(layer), *inputs_in(layer)}
    if _copies_itself(layer):
        names = {name for name in names if isinstance(table[name], ATOMS)}
    return {name: value for name, value in table.items() if name in names}


def parts_of(model: nn.Module) -> dict[int, Any]:
    """The model's modules, parameters and buffers, by id."""
    parts = {}
    for module in model.modules():
        for part in (module, *parameters_of(module).values(), *buffers_of(module).values()):
            if part is not None:
                parts[id(part)] = part
    return parts


def translator_for(model: nn.Module, pairs: Iterable[tuple[nn.Module, nn.Module]]) -> Translator:
    """A translator from `model` to the copy whose layers are the second of each pair."""
    twins = parts_of(model)
    for layer, twin in pairs:
        twins[id(layer)] = twin
        tensors = {**parameters_of(twin), **buffers_of(twin)}
        own = {name: each.raws()[0] for name, each in computed_in(layer).items()}
        for name, tensor in {**own, **parameters_of(layer), **buffers_of(layer)}.items():
            if tensor is not None and tensors.get(name) is not None:
                twins[id(tensor)] = tensors[name]
    twins.update({id(module): twins[id(unwrap(module))] for module in model.modules()})
    return Translator(twins)


def copy_attribute(
    translate: Translator, twin: nn.Module, name: str, value: Any, path: str
) -> None:
    """Give `twin` its counterpart of the attribute `name`."""
    new = vars(twin)[name] = translate(value)
    if name != "forward":
        return
    if new == types.MethodType(type(twin).forward, twin):
        del vars(twin)[name]  # it had only been compiled
    elif new is value and not isinstance(value, CODE):
        raise TypeError(
            f"{join(path, name)} has been replaced by a {type(value).__name__}, which would go on "
            "running the live weights in a copy. Keep that object outside the model, or use "
            "ModelAverage's swapped()."
        )


def skeleton(model: M) -> M:
    """A deep copy without wrappers, which still shares its plain attributes and hooks."""
    memo: dict[int, Any] = {}
    parts = parts_of(model)
    for module in model.modules():
        if is_fsdp(module):
            raise ValueError(
                "A model sharded by FSDP2 cannot be copied. Use ModelAverage's "
                "averaged_state_dict() or swapped(), or load the full state dict into a model "
                "that is not sharded."
            )
        for value in [*vars(module).values(), *buffers_of(module).values()]:
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Tensor) and not item.is_leaf:  # torch refuses to copy these
                    memo[id(item)] = item.detach().clone()
        if unwrap(module) is module:
            hooks = [hook for table in call_hooks_of(module) for hook in table.values()]
            shared = [*attributes_of(module).values(), *hooks]
            memo.update({id(value): value for value in shared if id(value) not in parts})
    for module in reversed(list(model.modules())):
        if unwrap(module) is not module:
            memo[id(module)] = copy.deepcopy(unwrap(module), memo)
    return copy.deepcopy(model, memo)


def restore_order(layer: nn.Module, folded: Collection[str]) -> None:
    """Order its parameters as a plain layer's, for code that pairs two models' by position."""
    parameters = parameters_of(layer)
    for name in plain_order(parameters, folded):
        parameters[name] = parameters.pop(name)


def _make_plain(source: nn.Module, layer: nn.Module, chosen: dict[str, Computed]) -> None:
    """Give `layer`, a copy of `source`, the `chosen` tensors as `source` applies them."""
    parameters = parameters_of(layer)
    for each in chosen.values():
        each.strip(layer)
    for name in inputs_in(source) if chosen.keys() == computed_in(source).keys() else ():
        for table in (vars(layer), parameters, buffers_of(layer)):
            table.pop(name, None)
    for name, each in chosen.items():
        value, raws = each.read().clone(), each.raws()
        if isinstance(raws[0], nn.Parameter):
            parameters[name] = nn.Parameter(value, any(raw.requires_grad for raw in raws))
        else:
            layer.register_buffer(name, value)
    restore_order(layer, chosen)


def _fold_ours(path: str, source: nn.Module, layer: nn.Module) -> None:
    """Fold our parametrizations out of `layer`, and leave the others' under torch's class."""
    lists = dict(lists_of(layer))
    _make_plain(source, layer, {name: computed_in(source)[name] for name in lists})
    rnn.restore_weight_list(layer)
    for name, plist in lists.items():
        others = [member for member in members_of(plist) if not isinstance(member, OwnMember)]
        if not others:
            continue
        value = getattr(layer, name).detach()
        if len(others) < len(plist):
            del plist[:]
            plist.extend(others)
            if all(hasattr(member, "right_inverse") for member in others):
                plist.right_inverse(value.clone())
            tolerance = max(1e-5, 2 * torch.finfo(value.dtype).eps)
            if not (evaluate(plist) - value).norm() <= tolerance * value.norm():
                raise ValueError(
                    f"{join(path, name)} has {type(others[0]).__name__} beside our "
                    "parametrization, and that alone cannot give the same weight. Fold both, "
                    "with others=True."
                )
        parametrize.register_parametrization(layer, name, nn.Identity())
        children_of(layer)["parametrizations"][name] = plist


def independent_copy(model: M, plain: bool = False, others: bool = True) -> M:
    """A copy that runs on its own weights alone, without parallel or compile wrappers.

    If `plain`, computed weights are folded: ours, and unless told otherwise the `others` too.
    """
    result = skeleton(model)
    walks = (layers_of(each, insides=True) for each in (model, result))
    triples = [(path, layer, twin) for (path, layer), (_, twin) in zip(*walks, strict=True)]
    for path, layer, twin in triples:
        forget_compilation(twin)
        computed = computed_in(layer) if plain else {}
        with up_to_date(lists_of(layer).values() if computed else (), always=True):
            if computed and others:
                _make_plain(layer, twin, computed)
            elif any(each.is_ours for each in computed.values()):
                _fold_ours(path, layer, twin)
    translate = translator_for(model, (triple[1:] for triple in triples))
    for path, layer, twin in triples:
        for name, value in attributes_of(layer).items():
            if vars(twin).get(name, twin) is value:  # unless the class's `__getstate__` drops it
                copy_attribute(translate, twin, name, value, path)
        for table in call_hooks_of(twin):
            table.update({key: translate(hook) for key, hook in table.items()})
    refresh_all(result.modules())
    with torch.no_grad():
        for twin in result.modules():
            if not lists_of(twin):
                rnn.restore_weight_list(twin)
    if plain and others:
        keep_savable(model, result)
    return result


def fold(model: M, *, others: bool = True) -> M:
    """An independent copy of `model`, of plain layers, with the same eval outputs.

    Every parametrization is folded into its weight (ours, torch's, your own), and so are torch's
    `spectral_norm` and `weight_norm` hooks and imaginaire's scaling hook. DataParallel, DDP and
    compile wrappers are dropped. The result exports and unpickles without normparam.

    A pretrained model that had others' parametrizations gets a `save_pretrained` of ours, which
    writes the keys that its architecture expects. Its pickle then needs normparam.

    Args:
        model: it is not changed.
        others: False leaves in place the parametrizations and hooks that are not ours, such as a
            weight norm that is part of a pretrained architecture.

    >>> from normparam import spectral_norm
    >>> fold(spectral_norm(nn.Linear(4, 2)))
    Linear(in_features=4, out_features=2, bias=True)
    """
    return independent_copy(model, plain=True, others=others)
