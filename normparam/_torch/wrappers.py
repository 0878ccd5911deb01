"""Seeing through DataParallel, DDP, `torch.compile` and FSDP2, and making replicas."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from normparam._torch.modules import forget_compilation

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

COMPILED_PREFIX = "_orig_mod"


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class that is slow to import, and has no instances until it has been."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def wrapped_name(module: nn.Module) -> str | None:
    """The name of the child that `module` only wraps, if it is such a wrapper."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return "module"
    if _is_a(module, "torch._dynamo.eval_frame", "OptimizedModule"):
        return COMPILED_PREFIX
    return None


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any parallel and compile wrappers."""
    while (name := wrapped_name(module)) is not None:
        module = module.get_submodule(name)
    return module


def is_sharded(tensor: object) -> TypeGuard[DTensor]:
    return type(tensor) is not Tensor and _is_a(tensor, "torch.distributed.tensor", "DTensor")


def is_unloaded_extra_state(value: object) -> bool:
    """Whether `value` is what `set_model_state_dict` passes for extra state that it lacks."""
    return _is_a(value, "torch.distributed.checkpoint.state_dict", "_EXTRA_STATE")


def is_flattened(plist: nn.Module) -> bool:
    """Whether FSDP1 holds the list's raw tensors, which then exist only while its layer runs."""
    table = plist._parameters
    if not table:
        return not plist._buffers and is_fsdp_managed(plist)
    return any(hasattr(parameter, "_fsdp_flattened") for parameter in table.values())


def is_under_fsdp1(layer: nn.Module) -> bool:
    """FSDP2 sets the second mark too, but always to True."""
    is_marked = any(hasattr(each, "_fsdp_flattened") for each in layer._parameters.values())
    return is_marked or vars(layer).get("_fsdp_use_orig_params") is False


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP swaps this module's parameters in and out."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def is_fsdp(module: nn.Module) -> bool:
    return _is_a(module, "torch.distributed.fsdp", "FSDPModule")


def whole(tensor: Tensor) -> Tensor:
    """The full tensor. For a sharded one, every rank must call this."""
    if not is_sharded(tensor):
        return tensor
    # An offloaded shard is not on the device where its process group works.
    moved: Any = tensor.to(tensor.device_mesh.device_type)
    full: Tensor = moved.full_tensor().to(tensor.device)
    return full


def local(tensor: Tensor) -> Tensor:
    """This rank's part of the tensor, sharing its memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def sharded_like(full: Tensor, like: Tensor) -> Tensor:
    """`full`, which every rank holds, split as `like` is. Differentiable."""
    if not is_sharded(like):
        return full
    from torch.distributed.tensor import DTensor, Replicate

    mesh = like.device_mesh
    everywhere: Any = DTensor.from_local(full, mesh, [Replicate()] * mesh.ndim, run_check=False)
    split: Tensor = everywhere.redistribute(mesh, like.placements)
    return split


def from_local(part: Tensor, like: Tensor, rows: int | None = None) -> Tensor:
    """This rank's `part` of a tensor that is split as `like` is, or of a stack of `rows` such."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor, Shard

    shape, placements = like.shape, list(like.placements)
    if rows is not None:
        shape = torch.Size([rows, *shape])
        for at, how in enumerate(placements):
            if not how.is_replicate():
                if type(how) is not Shard:
                    raise NotImplementedError(
                        f"An average of tensors placed as {how} cannot be saved. Save "
                        "averaged_state_dict() instead."
                    )
                placements[at] = Shard(how.dim + 1)
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        part.contiguous(), like.device_mesh, placements, run_check=False, shape=shape, stride=stride
    )


def gathered(state: Mapping[str, Tensor], wanted: bool = True) -> dict[str, Tensor]:
    """Whole tensors. Gathered ones leave the device one by one, as they would not all fit."""
    found = ((k, whole(v), is_sharded(v)) for k, v in state.items())
    return {key: value.cpu() if sharded else value for key, value, sharded in found if wanted}


def placed(state: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors, split as those of their names in `like` are."""
    return {
        key: sharded_like(value.to(like[key].device), like[key]) if key in like else value
        for key, value in state.items()
    }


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
