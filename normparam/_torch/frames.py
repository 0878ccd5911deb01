"""The only file that looks at the stack, for what torch and transformers tell their hooks nowhere.

A frame is matched by its code object, or by its module and its name. Only the locals of such
frames are read, so a user's function is never taken for one of theirs, nor its locals kept alive.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer

_CALL = nn.Module._call_impl.__code__
_ASKED = "normparam: asked"


def _frames() -> Iterator[FrameType]:
    """The running calls, innermost first."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _calls(module: str, *names: str) -> Iterator[FrameType]:
    """The running calls of the functions of these names that `module` defines."""
    for frame in _frames():
        if frame.f_code.co_name in names and frame.f_globals.get("__name__") == module:
            yield frame


class Registration(NamedTuple):
    """The arguments of a `register_parametrization` call in progress."""

    layer: nn.Module
    name: str
    member: nn.Module


def registration() -> Registration | None:
    """The `register_parametrization` call in progress, if there is one.

    torch never tells a parametrization its layer, and its hooks fire only after the layer has been
    changed, or not at all. The call's own arguments are there before anything has happened.
    """
    for frame in _calls(parametrize.__name__, "register_parametrization"):
        given = frame.f_locals
        return Registration(given["module"], given["tensor_name"], given["parametrization"])
    return None


def is_in_forward() -> bool:
    """Whether some module is being called."""
    return any(frame.f_code is _CALL for frame in _frames())


def running_modules() -> list[nn.Module]:
    """The modules that are being called, outermost first."""
    return [frame.f_locals["self"] for frame in _frames() if frame.f_code is _CALL][::-1]


def outermost_call() -> object:
    """A token that is the same for as long as the outermost call of a module lasts."""
    calls = [frame for frame in _frames() if frame.f_code is _CALL]
    return calls[-1].f_locals.setdefault(_ASKED, object()) if calls else object()


def is_initialising() -> bool:
    """Whether a function of `nn.init` is running. Some end in a copy."""
    return any(frame.f_globals is vars(nn.init) for frame in _frames())


def is_merging_adapter() -> bool:
    """Whether peft is adding an adapter to a weight, or taking it out."""
    modules = {str(frame.f_globals.get("__name__")) for frame in _frames()}
    return any(any(_calls(m, "merge", "unmerge")) for m in modules if m.startswith("peft."))


def is_parallelizing() -> bool:
    """Whether torch is splitting a module for tensor parallelism."""
    return any(_calls("torch.distributed.tensor.parallel.api", "parallelize_module"))


def export_call_once() -> tuple[nn.Module, dict[str, Any] | None] | None:
    """The model that `torch.export` is tracing, and the first time also its real tensors."""
    for frame in _calls("torch.export._trace", "_export_for_training", "_export"):
        if "original_state_dict" in (own := frame.f_locals):
            is_first, own[_ASKED] = _ASKED not in own, True
            return own["mod"], own["original_state_dict"] if is_first else None
    return None


def modules_that_raised(error: BaseException) -> list[Any]:
    """The modules that were being called when `error` was raised, innermost first."""
    found = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is _CALL]
    return [frame.f_locals["self"] for frame in reversed(found)]


def _root_once(method: str, default: nn.Module | None) -> nn.Module | None:
    found = list(_calls(nn.Module.__module__, method))
    if not found:
        return default
    own = found[-1].f_locals
    if _ASKED in own:
        return None
    own[_ASKED] = True  # a note among the call's locals ends exactly when the call does
    root: nn.Module = own["self"]
    return root


def mode_root_once(module: nn.Module) -> nn.Module | None:
    """The outermost module whose `train` is reaching `module`. One call gives it only once."""
    return _root_once("train", module)


def load_root_once() -> nn.Module | None:
    """The module whose `load_state_dict` is running. One call gives it only once."""
    return _root_once("load_state_dict", None)


def optimizers_around(optimizer: Optimizer) -> list[Any]:
    """From one of the optimizer's step hooks: those whose step is running around that step.

    `super().step()` calls hooks too, as does an optimizer inside a wrapper. The stack is asked,
    since a depth counter would stay wrong after a step that raised.
    """
    steps = (frame.f_locals for frame in _calls("torch.optim.optimizer", "wrapper"))
    owners = [own["self"] if "self" in own else own.get("args", [None])[0] for own in steps]
    return owners[1:] if owners and owners[0] is optimizer else owners


class Pretrained(NamedTuple):
    """What transformers' `from_pretrained` is loading."""

    model: nn.Module | None
    state: dict[str, Any]
    files: list[str]


def pretrained_call() -> Pretrained | None:
    """The `from_pretrained` of transformers that is running. It ends by calling `eval`."""
    for frame in _calls("transformers.modeling_utils", "from_pretrained"):
        own = frame.f_locals
        state, files = own.get("state_dict"), own.get("checkpoint_files")
        return Pretrained(own.get("model"), dict(state or {}), list(files or ()))
    return None


def is_saving_pretrained() -> bool:
    """Whether transformers' `save_pretrained` is running."""
    return any(_calls("transformers.modeling_utils", "save_pretrained"))


def trainer_call() -> tuple[Any, str | None] | None:
    """The Trainer of transformers that is training, and the folder that it resumes from."""
    for frame in _calls("transformers.trainer", "train", "_inner_training_loop"):
        return frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
    return None
