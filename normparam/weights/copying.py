"""Independent copies of a model: as it is, or with its derived weights made plain."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from normparam._torch import rnn, stock_norms
from normparam._torch.layer_class import base_class
from normparam._torch.lists import lists_of
from normparam._torch.modules import (
    OWN_FIELDS,
    buffers_of,
    call_hooks_of,
    children_of,
    forget_compilation,
    join,
    parameters_of,
    pre_hooks_of,
)
from normparam._torch.wrappers import is_fsdp, unwrap
from normparam.spectral.base import Parametrization
from normparam.weights import computed as derived
from normparam.weights.computed import derived_names, layers_of, raw_tensors
from normparam.weights.walk import ATOMS, CODE, Carrier

M = TypeVar("M", bound=nn.Module)


def _copies_itself(layer: nn.Module) -> bool:
    """As scripted, traced and quantized modules do."""
    return hasattr(base_class(layer), "__deepcopy__")


def attributes_of(layer: nn.Module) -> dict[str, Any]:
    """What the layer holds apart from torch's tables and the tensors that are derived."""
    if isinstance(layer, Parametrization):
        return {}
    table = vars(layer)
    names = table.keys() - OWN_FIELDS
    if isinstance(layer, nn.RNNBase):
        names -= set(rnn.WEIGHT_LIST)
    if pre_hooks_of(layer):
        names -= {*derived_names(layer), *derived.hooks_inputs(layer)}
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


def carrier_for(model: nn.Module, pairs: Iterable[tuple[nn.Module, nn.Module]]) -> Carrier:
    """From `model` to the copy whose layers are the second of each pair."""
    twins = parts_of(model)
    for layer, twin in pairs:
        twins[id(layer)] = twin
        tensors = {**parameters_of(twin), **buffers_of(twin)}
        own = {name: raw_tensors(layer, name)[0] for name in derived_names(layer)}
        for name, tensor in {**own, **parameters_of(layer), **buffers_of(layer)}.items():
            if tensor is not None and tensors.get(name) is not None:
                twins[id(tensor)] = tensors[name]
    twins.update({id(module): twins[id(unwrap(module))] for module in model.modules()})
    return Carrier(twins)


def carry(carrier: Carrier, twin: nn.Module, name: str, value: Any, path: str) -> None:
    """Give `twin` its counterpart of the attribute `name`."""
    new = vars(twin)[name] = carrier(value)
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


def _skeleton(model: M) -> M:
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


def _make_plain(source: nn.Module, layer: nn.Module) -> None:
    """Strip `layer`, a copy of `source`, and give it the tensors that `source` applies."""
    object.__setattr__(layer, "__class__", base_class(source))
    if lists_of(source):
        del children_of(layer)["parametrizations"]
    parameters = parameters_of(layer)
    for name in [*derived_names(source), *derived.hooks_inputs(source)]:
        for table in (vars(layer), parameters, buffers_of(layer)):
            table.pop(name, None)
    if (key := derived.scaling_hook(source)) is not None:
        del pre_hooks_of(layer)[key]
    stock_norms.drop_hooks(layer)
    for name in derived_names(source):
        value, raws = derived.applied(source, name).clone(), raw_tensors(source, name)
        if isinstance(raws[0], nn.Parameter):
            parameters[name] = nn.Parameter(value, any(raw.requires_grad for raw in raws))
        else:
            layer.register_buffer(name, value)
    # Restore the usual order, for code that pairs two models' parameters by position.
    if isinstance(layer, nn.RNNBase):
        first = rnn.weight_names(layer)
    else:
        first = [name for name in derived_names(source) if "bias" not in name]
    for name in dict.fromkeys([*first, *parameters]):
        if name in parameters:
            parameters[name] = parameters.pop(name)


def independent_copy(model: M, plain: bool = False) -> M:
    """A copy that runs on its own weights alone, without parallel or compile wrappers."""
    result = _skeleton(model)
    walks = (layers_of(each, insides=True) for each in (model, result))
    triples = [(path, layer, twin) for (path, layer), (_, twin) in zip(*walks, strict=True)]
    for _, layer, twin in triples:
        forget_compilation(twin)
        if plain and derived_names(layer):
            _make_plain(layer, twin)
    carrier = carrier_for(model, (triple[1:] for triple in triples))
    for path, layer, twin in triples:
        for name, value in attributes_of(layer).items():
            if vars(twin).get(name, twin) is value:  # unless the class's `__getstate__` drops it
                carry(carrier, twin, name, value, path)
        for table in call_hooks_of(twin):
            table.update({key: carrier(hook) for key, hook in table.items()})
    with torch.no_grad():
        for twin in result.modules():
            derived.rerun_hooks(twin)
            if not lists_of(twin):
                rnn.restore_weight_list(twin)
    return result


def fold(model: M) -> M:
    """An independent copy of `model`, of plain layers, with the same eval outputs.

    Every parametrization is folded into its weight (ours, torch's, your own), and so are torch's
    `spectral_norm` and `weight_norm` hooks and imaginaire's scaling hook. DataParallel, DDP and
    compile wrappers are dropped. The result exports and unpickles without normparam.

    >>> from normparam import spectral_norm
    >>> fold(spectral_norm(nn.Linear(4, 2)))
    Linear(in_features=4, out_features=2, bias=True)
    """
    return independent_copy(model, plain=True)
