"""Advancing state that lives in a dict, for `torch.func` training loops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam.functional.iteration import State


def advance_buffers(
    model: nn.Module, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A copy of `buffers` whose spectral-norm state has followed `params` by one advance.

    Nothing is written: `model` only says where the parametrizations are. As in
    `functional_call`, a parameter that is left out is read from the model. Works under `vmap`.

    Args:
        model: the module that `functional_call` is given.
        params: the parameters after the update, by name.
        buffers: the buffers before it, by name.
    """
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    given = {**params, **buffers}
    for name in given:
        if name not in own:
            raise ValueError(
                f"The model has no tensor named {name!r}. "
                "Pass dicts made from this model's named_parameters() and named_buffers()."
            )
    # By identity, since a tied tensor is given under one name only.
    values = {id(own[name]): value for name, value in given.items()}

    def read(tensor: Tensor) -> Tensor:
        return values.get(id(tensor), tensor).detach()

    result = dict(buffers)
    for path, chain in model.named_modules():
        if not isinstance(chain, ParametrizationList):
            continue
        tracking = [index for index, link in enumerate(chain) if getattr(link, "tracks", False)]
        if not tracking:
            continue
        suffixes = [""] if chain.is_tensor else [str(n) for n in range(chain.ntensors)]
        inputs = tuple(read(getattr(chain, f"original{suffix}")) for suffix in suffixes)
        for link in list(chain)[: tracking[0]]:
            tensors = [*link.named_parameters(), *link.named_buffers()]
            copies = {name: read(tensor).clone() for name, tensor in tensors}
            inputs = (torch.func.functional_call(link, copies, inputs),)
        names = [f"{path}.{tracking[0]}.{field}" for field in State._fields]
        if any(name not in buffers for name in names):
            raise ValueError(
                f"buffers lacks the state of {path}. Pass dict(model.named_buffers()), whole."
            )
        state = State(*[buffers[name] for name in names])
        norm: Any = chain[tracking[0]]
        result.update(zip(names, norm.next_state(inputs[0], state), strict=True))
    return result
