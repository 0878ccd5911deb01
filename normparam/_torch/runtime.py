"""What torch is doing right now: tracing, transforming, or running a backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map
from torch.utils.hooks import RemovableHandle, unserializable_hook

from normparam._torch.wrappers import is_sharded
from normparam._undo import Undo

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

PLAIN = (Tensor, nn.Parameter)
is_transforming = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
# torch 2.9's compiler takes the public `is_exporting()` to be always true. 2.16 has no flag.
_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]
_functorch = torch._C._functorch
_batched = _functorch.is_legacy_batchedtensor

foreach_copy_ = torch._foreach_copy_
map_leaves = tree_map


def is_observed() -> bool:
    """Whether one of torch's compilers, tracers or transforms is looking on.

    Someone else's dispatch mode does not count: a profiler must see the code that normally runs.
    """
    if torch.compiler.is_compiling() or is_transforming() or _tracing():
        return True
    if _dispatch_modes():
        modes = _get_current_dispatch_mode_stack()
        if any(type(mode).__module__.startswith("torch.") for mode in modes):
            return True
    return forward_ad._current_level >= 0


def is_eager(tensor: Tensor) -> bool:
    """Whether `tensor` is ordinary data, on which operations simply run."""
    return not is_observed() and type(tensor) in PLAIN and not _batched(tensor)


def is_tracing_for_onnx() -> bool:
    """Whether `torch.onnx.export(dynamo=False)` is running, which knows few operations."""
    return _tracing() and torch.onnx.is_in_onnx_export()


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def rows_of_length(rows: Tensor, length: Tensor) -> Tensor:
    """Each real row rescaled to its `length`, in one kernel."""
    return torch._weight_norm(rows, length, 0)


def when_traced(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def version_of(tensor: Tensor) -> int:
    """A count of in-place writes. It misses fused optimizers, and writes through `.data`."""
    return tensor._version


def shift_versions(tensors: Sequence[Tensor], undo: Undo) -> None:
    """A graph that saves one of `tensors` can be differentiated only on its own side of `undo`.

    That is for tensors that hold other values until then, and are restored exactly.
    """
    own = tuple(tensor for tensor in tensors if not tensor.is_inference())
    before = tuple(map(version_of, own))
    undo.add(torch._C._autograd._unsafe_set_version_counter, own, before)
    # So far ahead that no training run brings the counters there.
    torch._C._autograd._unsafe_set_version_counter(own, tuple(n + 2**30 for n in before))


def is_optimizing() -> bool:
    """Whether `torch.compile` is tracing, and not for an export."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    return not (torch.compiler._is_exporting_flag if _HAS_FLAG else torch.compiler.is_exporting())


def is_known_smaller(size: int, other: int) -> bool:
    """`size < other` while compiling, or False where a dynamic size would need a guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(size < other)


def uncompiled(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(F, functools.wraps(function)(_disable_dynamo(function)))


def never_traced(function: F) -> F:
    """Have the compiler pass over a hook and all that it calls, at no cost when it is called."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unobserved(function: Callable[[], T]) -> T:
    """Run it on ordinary tensors, out of sight of any tracer or transform. Those are per thread."""
    if not is_observed():
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a transform of `torch.func` stands between us and its values."""
    return _functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped_values(tensor: Tensor) -> tuple[Tensor, bool]:
    """What lies under such wrappers, and whether one of them is `vmap`'s."""
    is_mapped = False
    while is_wrapped(tensor):
        is_mapped |= _functorch.is_batchedtensor(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, is_mapped


def compiled_from(function: object) -> Any:
    """What `torch.compile` was given, if `function` is its result."""
    # `functools.wraps` copies the attribute to other people's wrappers.
    is_own = getattr(function, "__globals__", {}).get("__name__") == "torch._dynamo.eval_frame"
    original = vars(function).get("_torchdynamo_orig_callable") if is_own else None
    # A method of torch's own is first put inside a function that the compiler does not skip.
    scope = getattr(original, "__globals__", {}).get("__name__")
    return (
        original.__wrapped__ if original and scope == "torch._dynamo.external_utils" else original
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python preamble, which only serves `torch.func`."""
    return cast(Callable[..., Tensor], super(torch.autograd.Function, function).apply)  # type: ignore[misc]


def is_wanted(ctx: Any, index: int) -> bool:
    """In a function's backward: whether this pass needs the gradient of that tensor argument.

    `ctx.needs_input_grad` is true for a weight even under `autograd.grad(output, input)`.
    """
    if torch.compiler.is_compiling():
        return True
    try:
        return bool(torch._C._will_engine_execute_node(ctx.next_functions[index][0]))
    except RuntimeError:  # torch refuses to say so of a leaf that `autograd.grad` was asked for
        return True


def calls_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether torch has wrapped this `step`. accelerate's and Lightning's wrappers are not."""
    return bool(getattr(type(optimizer).step, "hooked", False))


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward pass ends, or now if the engine is not running."""
    if torch._C._current_graph_task_id() == -1:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def on_gradient(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook` when a gradient arrives, even if the parameter is frozen for now."""
    wanted = parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        # `swap_tensors` leaves a table on the object but its C++ half on the old tensor, so each
        # is assigned again.
        if is_sharded(parameter):  # FSDP2 calls these hooks itself, and no others
            handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
            parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
        else:  # this kind fires under `autograd.grad` too
            handle = parameter.register_hook(unserializable_hook(hook))
            parameter._backward_hooks = parameter._backward_hooks
    finally:
        parameter.requires_grad_(wanted)
    return handle


def has_values(tensor: Tensor) -> bool:
    """False on the meta device, and where someone has freed the tensor's memory."""
    if tensor.is_meta or not tensor.numel() or tensor.layout is not torch.strided:
        return False
    return type(tensor) not in PLAIN or tensor.untyped_storage().nbytes() > 0


# A compiler would drop a plain `clone`, and save its input instead.
@torch.library.custom_op("normparam::opaque_copy", mutates_args=())
def _opaque_copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


_opaque_copy.register_fake(torch.empty_like)


def steady(buffer: Tensor) -> Tensor:
    """`buffer`, safe from DDP's broadcast between two compiled forwards and their backward.

    On older torch that broadcast counts as a write, which would make the backward pass raise.
    """
    if not is_optimizing():
        return buffer
    if buffer.requires_grad or not (dist.is_available() and dist.is_initialized()):
        return buffer
    copy: Tensor = _opaque_copy(buffer)
    return copy
