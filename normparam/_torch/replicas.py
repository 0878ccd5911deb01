"""A DataParallel replica, made on the model's own device."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from normparam._torch.modules import forget_compilation
from normparam._torch.wrappers import unwrap

REGISTERED = ("_parameters", "_buffers", "_modules")
"""The attributes in which a module keeps all that `replicate` copies."""


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def replicate(model: nn.Module, copy: Callable[[Tensor], Tensor]) -> dict[nn.Module, nn.Module]:
    """Each module's replica, as `nn.parallel.replicate` builds it with `copy` as the broadcast.

    Wrappers are looked through, and a scripted module, which torch copies whole, is its own.
    """
    replicas: dict[nn.Module, nn.Module] = {}

    def build(module: nn.Module) -> nn.Module:
        module = unwrap(module)
        if isinstance(module, torch.jit.ScriptModule):
            return module
        if module not in replicas:
            replica = replicas[module] = module._replicate_for_data_parallel()
            forget_compilation(replica)
            for name, child in module._modules.items():
                replica._modules[name] = None if child is None else build(child)
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    setattr(replica, name, copy(tensor))
                elif name in module._parameters:
                    replica._parameters[name] = None
        return replicas[module]

    build(model)
    return replicas
