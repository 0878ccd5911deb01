"""A module's own tables and hooks, and the private methods that subclasses override."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

PADDING_LIST = "_reversed_padding_repeated_twice"
CONVS: tuple[Any, ...] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
OWN_FIELDS = frozenset([*vars(nn.Module()), "_compiled_call_impl"])


def _scripted(table: Any) -> dict[str, Any]:
    """A scripted module's table, which lives in C++, as a dict."""
    return dict(table.items())


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The live table of the module's own parameters. A value may be None."""
    table = module._parameters
    return table if isinstance(table, dict) else _scripted(table)


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The live table of the module's own buffers. A value may be None."""
    table = module._buffers
    return table if isinstance(table, dict) else _scripted(table)


def children_of(module: nn.Module) -> dict[str, Any]:
    """The live table of the module's children. A value may be None."""
    table = module._modules
    return table if isinstance(table, dict) else _scripted(table)


def attribute_of(module: nn.Module, name: str) -> Any:
    """`getattr`, but five times as quick for one of the module's own parameters."""
    return module.__getattr__(name) if name in module._parameters else getattr(module, name)


def pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    """The live table of the module's forward pre-hooks."""
    return module._forward_pre_hooks


def call_hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """The live tables of the hooks that calling the module runs."""
    return [vars(module)[name] for name in CALL_HOOKS]


def bare_copy(
    layer: nn.Module, cls: type[nn.Module], parameters: dict[str, Any], buffers: dict[str, Any]
) -> nn.Module:
    """A `cls` with the layer's settings, these tensors, and no children."""
    twin = object.__new__(cls)
    vars(twin).update(vars(layer), _parameters=parameters, _buffers=buffers, _modules={})
    return twin


def is_saved(module: nn.Module, name: str) -> bool:
    """Whether the tensor `name` belongs in the state dict."""
    return name not in module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__  # accelerate's hooks
    )


def forget_compilation(module: nn.Module) -> None:
    """Drop what `module.compile()` left: in a copy it would still run the original."""
    vars(module).pop("_compiled_call_impl", None)


@contextlib.contextmanager
def in_mode(modules: Iterable[nn.Module], training: bool) -> Iterator[None]:
    """Set these modules' mode for a while, without calling their `train`."""
    changed = [module for module in modules if module.training != training]
    for module in changed:
        module.training = training
    try:
        yield
    finally:
        for module in changed:
            module.training = not training


def is_batch_norm(module: nn.Module) -> bool:
    """Whether the module is a batch norm of any kind that keeps running statistics."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats


def convolves_as_stock(base: Any) -> bool:
    """Whether `convolve` does for this class what it does for torch's own Conv layers."""
    return any(getattr(base, "_conv_forward", None) is conv._conv_forward for conv in CONVS)


def has_stock_conv_forward(base: type[nn.Module]) -> bool:
    stock = CONVS if convolves_as_stock(base) else TRANSPOSED
    return any(base.forward is conv.forward for conv in stock)


def convolve(layer: Any, input: Tensor, kernel: Tensor) -> Tensor:
    """The Conv layer's forward, with `kernel` for its weight."""
    output: Tensor = layer._conv_forward(input, kernel, layer.bias)
    return output


@dataclass
class Load:
    """One module's part of a `load_state_dict` call. `state` may be edited; children see that."""

    state: dict[str, Any]
    prefix: str
    missing: list[str]
    unexpected: list[str]
    errors: list[str]
    proceed: Callable[[], None]
    """Load the module's own tensors as torch would."""


def _load_request(base: type[nn.Module], module: nn.Module, args: tuple[Any, ...]) -> Load:
    state, prefix, _, _, missing, unexpected, errors = args
    return Load(
        state,
        prefix,
        missing,
        unexpected,
        errors,
        lambda: base._load_from_state_dict(module, *args),
    )


def load_override(base: type[nn.Module], load: Callable[[Any, Load], None]) -> dict[str, Any]:
    """Class members that send a subclass of `base` through `load` when it is loaded."""

    def _load_from_state_dict(self: nn.Module, *args: Any) -> None:
        load(self, _load_request(base, self, args))

    return {"_load_from_state_dict": _load_from_state_dict}


def cast_override(base: type[nn.Module], after: Callable[[Any], None]) -> dict[str, Any]:
    """Class members that call `after` once `.to()` or its kin has run on a subclass of `base`."""

    def _apply(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        result = base._apply(self, *args, **kwargs)
        after(self)
        return cast(nn.Module, result)

    return {"_apply": _apply}


EXTRA_STATE_KEY = "_extra_state"
PICKLED_TABLES = ("_parameters", "_buffers", "_modules")  # in the state of a pickled module
UNSAVED_FIELD = "_non_persistent_buffers_set"
PARAMETERS_FIELD = "_parameters"
RESET_METHODS = ("reset_parameters", "_reset_parameters")  # attention layers have the second


class HookedModule(nn.Module):
    """A module that is told of casts, loads, saves and replicas."""

    def _before_cast(self) -> None:
        """Called before `.to()` or its kin."""

    def _on_cast(self, before: dict[str, Tensor]) -> None:
        """Called after `.to()` or its kin, with the module's own buffers as they were."""

    def _on_load(self, load: Load) -> None:
        load.proceed()

    def _on_save(self, state: dict[str, Any], prefix: str) -> None:
        """Called after the module's own tensors have been added to `state`."""

    def _on_replicate(self) -> None:
        """Called when DataParallel copies it."""

    def _replicate_for_data_parallel(self) -> Any:
        self._on_replicate()
        return super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._before_cast()
        before = dict(buffers_of(self))
        nn.Module._apply(self, fn, recurse)
        self._on_cast(before)
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        self._on_load(_load_request(nn.Module, self, args))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._on_save(destination, prefix)


class TransientHook:
    """A hook that does nothing in a copy or a pickle, and needs no normparam there."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self.function = function

    def __call__(self, module: nn.Module, *_: Any) -> None:
        self.function(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (0, "__init__")  # a builtin that takes any arguments and returns None


def after_load(module: nn.Module, function: Callable[[Any], object]) -> RemovableHandle:
    """Call `function(module)` when a state dict has been loaded into it and its children."""
    table = module._load_state_dict_post_hooks  # a scripted module refuses the public method
    handle = RemovableHandle(table)
    table[handle.id] = TransientHook(function)
    return handle


def has_step_hooks(optimizer: object) -> bool:
    """False for a wrapper that skipped `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")
