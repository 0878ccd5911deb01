"""How much each aten operation can stretch a distance, in the 2-norm over whole tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam.linalg.conv import Axis, Geometry, per_axis
from normparam.linalg.matrix import double, on_host
from normparam.linalg.tight import proved_norm, spectrum


class NoBoundError(Exception):
    """This use of the operation has no known bound."""


class Ellipsoid(NamedTuple):
    """The image of the unit ball under `[root, diag(axes)]`. Kept apart, the root stays narrow."""

    root: Tensor
    axes: Tensor
    """A column."""

    def times(self, gain: Tensor | float) -> Ellipsoid:
        """Scaled by a number, or by a column."""
        return Ellipsoid(self.root * gain, self.axes * gain)


@dataclass
class Varying:
    """A value that depends on the model's input, and its Lipschitz bound in that input."""

    value: Any
    bound: float
    padded: tuple[Varying, list[int], str] | None = None
    """If padding made it: of what, by how much, and in which mode."""
    shape: Ellipsoid | None = None
    """The ellipsoid that its change lies in, if one is known: see `coupling`."""
    inputs: frozenset[object] = frozenset()
    """Which of the model's inputs it depends on."""


def side_by_side(values: Iterable[object]) -> float:
    """The bound of a concatenation. Parts that share no input cannot all change fastest."""
    parts = [each for each in values if isinstance(each, Varying)]
    inputs = {each for part in parts for each in part.inputs}
    return max(
        (math.hypot(*[p.bound for p in parts if each in p.inputs]) for each in inputs), default=0.0
    )


@dataclass
class Call:
    """One operation: its arguments by name, in which a `Varying` marks each that varies."""

    args: dict[str, Any]
    result: Any
    rerun: Callable[[Tensor], Any]
    """The same call with another tensor as its first argument."""

    def only(self, name: str | None = None) -> Varying:
        """The argument `name` (by default the first), which must be the only one that varies."""
        name = name or next(iter(self.args))
        others = [value for key, value in self.args.items() if key != name]
        others += [item for value in others if isinstance(value, list) for item in value]
        chosen = self.args[name]
        if not isinstance(chosen, Varying) or any(isinstance(other, Varying) for other in others):
            raise NoBoundError
        return chosen

    def spread(self, argument: Any) -> float:
        """An argument's bound once it is broadcast to the result; 0 for a constant."""
        if not isinstance(argument, Varying):
            return 0.0
        return argument.bound * math.sqrt(self.result.numel() / max(argument.value.numel(), 1))


def _largest(value: Tensor | float) -> float:
    values = torch.as_tensor(value, dtype=torch.float64).abs()
    return float(values.max()) if values.numel() else 0.0


def _matrix_norm(matrix: Tensor) -> float:
    if matrix.ndim > 2:
        raise NoBoundError
    return _largest(spectrum(matrix, 0)) * (1 + 1e-10)


def _product(call: Call, left: str, right: str) -> tuple[Varying, Any]:
    """The varying factor of a product and the constant one."""
    varying, constant = call.args[left], call.args[right]
    if isinstance(constant, Varying):
        varying, constant = constant, varying
    if isinstance(constant, Varying):
        raise NoBoundError
    return varying, constant


def _multiply(call: Call) -> float:
    varying, constant = _product(call, "self", "other")
    return call.spread(varying) * _largest(constant)


def _divide(call: Call) -> float:
    if call.args.get("rounding_mode") is not None:
        raise NoBoundError
    spread = call.spread(call.only())
    return spread * _largest(1 / torch.as_tensor(call.args["other"], dtype=torch.float64))


def _matmul(call: Call) -> float:
    varying, constant = _product(call, *list(call.args)[:2])
    return varying.bound * _matrix_norm(constant)


def _addmm(call: Call) -> float:
    added = abs(call.args["beta"]) * call.spread(call.args["self"])
    if not any(isinstance(call.args[name], Varying) for name in ("mat1", "mat2")):
        return float(added)
    varying, constant = _product(call, "mat1", "mat2")
    return float(added + abs(call.args["alpha"]) * varying.bound * _matrix_norm(constant))


def _add(call: Call, scaled: str = "other", plain: str = "self") -> float:
    return float(
        call.spread(call.args[plain]) + abs(call.args["alpha"]) * call.spread(call.args[scaled])
    )


def _convolve(call: Call, transposed: bool) -> float:
    source, args, mode = call.only(), call.args, "zeros"
    kernel = args["weight"]
    if kernel.is_complex():
        raise NoBoundError
    count = kernel.ndim - 2
    strides, dilations = per_axis(args["stride"], count), per_axis(args["dilation"], count)
    if isinstance(args["padding"], str):
        same = args["padding"] == "same"
        totals = [same * d * (k - 1) for d, k in zip(dilations, kernel.shape[2:], strict=True)]
    else:
        totals = [2 * padding for padding in per_axis(args["padding"], count)]
    pads = [(total // 2, total - total // 2) for total in totals]
    if source.padded and len(source.padded[1]) == 2 * count and not (any(totals) or transposed):
        # Taken together they are tighter: circular padding repeats pixels, yet costs nothing.
        source, amounts, mode = source.padded
        pads = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    sizes = source.value.shape[-count:]
    extras = per_axis(args["output_padding"] if transposed else 0, count)
    axes = zip(kernel.shape[2:], strides, dilations, pads, extras, sizes, strict=True)
    geometry = Geometry(
        tuple(Axis(k, s, d, pad[0], pad[1], extra, size) for k, s, d, pad, extra, size in axes),
        args["groups"],
        mode,
        transposed,
    )
    return source.bound * proved_norm(kernel, 0, geometry)


def _nonnegative(call: Call) -> float:
    """An affine map with no negative coefficient: `sqrt(max row sum * max column sum)` (Schur)."""
    source = call.only()
    ones = torch.ones_like(source.value, dtype=torch.float64, requires_grad=True)
    with torch.enable_grad():
        rows = call.rerun(ones) - call.rerun(torch.zeros_like(ones))
        (columns,) = torch.autograd.grad(rows.sum(), ones)
    return source.bound * math.sqrt(_largest(rows.detach()) * _largest(columns))


def _max_pool(call: Call, count: int) -> float:
    """An input counts once for each window that it lies in."""
    args = call.args
    kernels = per_axis(args["kernel_size"], count)
    strides = per_axis(args["stride"] or kernels, count)
    axes = zip(kernels, strides, per_axis(args["dilation"], count), strict=True)
    windows = math.prod(-(-k // (s // math.gcd(s, d))) for k, s, d in axes)
    return call.only().bound * math.sqrt(windows)


def _adaptive_max_pool(call: Call) -> float:
    source = call.only()
    windows = 1
    for size, out in zip(source.value.shape, call.result[0].shape, strict=True):
        spans = [range(at * size // out, -(-(at + 1) * size // out)) for at in range(out)]
        windows *= max(sum(place in span for span in spans) for place in range(size))
    return source.bound * math.sqrt(windows)


def _batch_norm(call: Call) -> float:
    source, args = call.only(), call.args
    if args.get("training") or args.get("running_var") is None:
        raise NoBoundError
    gain = 1.0 if args["weight"] is None else double(args["weight"])
    return source.bound * _largest(gain / (double(args["running_var"]) + args["eps"]).sqrt())


def _softplus(args: dict[str, Any]) -> float:
    if args["threshold"] < 20:  # it jumps there, by more than rounding
        raise NoBoundError
    return 1.0


def _off_in_eval(args: dict[str, Any]) -> float:
    if args["train"]:
        raise NoBoundError
    return 1.0


def _pointwise(slope: float | Callable[[dict[str, Any]], float]) -> Callable[[Call], float]:
    def rule(call: Call) -> float:
        source = call.only()
        bound = source.bound
        if isinstance(call.result, Tensor):  # a clamp between tensors may broadcast
            bound = max(bound, call.spread(source))
        return bound * (slope(call.args) if callable(slope) else slope)

    return rule


def _extreme(call: Call) -> float:
    if "other" in call.args:
        return math.hypot(call.spread(call.args["self"]), call.spread(call.args["other"]))
    return call.only().bound


SLOPES: dict[str, float | Callable[[dict[str, Any]], float]] = {
    **dict.fromkeys(
        "relu relu6 tanh hardtanh abs neg sin cos clamp clamp_min clamp_max log_sigmoid "  # noqa: SIM905
        "log_sigmoid_forward amax amin sort topk reshape _unsafe_view flatten "
        "unflatten squeeze unsqueeze permute transpose t clone alias detach contiguous to _to_copy "
        "slice select narrow split split_with_sizes chunk unbind flip roll pixel_shuffle "
        "pixel_unshuffle channel_shuffle".split(),
        1.0,
    ),
    "view": lambda args: math.inf if "dtype" in args else 1.0,
    "sigmoid": 0.25,
    "hardsigmoid": 0.1666667,  # torch rounds 1 / 6 upwards
    "hardswish": 1.5,
    "silu": 1.09984,
    "mish": 1.08850,
    "gelu": 1.12900,  # 1.12891 exactly, 1.12899 with the tanh approximation
    "softmax": 0.5,
    "_softmax": 0.5,
    "softplus": _softplus,
    "leaky_relu": lambda args: max(1.0, abs(args["negative_slope"])),
    "prelu": lambda args: max(1.0, _largest(args["weight"])),
    "elu": lambda args: abs(args["scale"]) * max(1.0, abs(args["alpha"] * args["input_scale"])),
    "celu": lambda args: 1.0 if args["alpha"] > 0 else math.inf,
    "selu": 1.75810,
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), _off_in_eval),
    **dict.fromkeys(
        ("log_softmax", "_log_softmax"),
        lambda args: math.sqrt(args["self"].value.shape[args["dim"]]),
    ),
}

RULES: dict[str, Callable[[Call], float]] = {
    **{name: _pointwise(slope) for name, slope in SLOPES.items()},
    **dict.fromkeys(
        "mean sum cumsum expand repeat index index_select gather pad constant_pad_nd im2col "  # noqa: SIM905
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d".split(),
        _nonnegative,
    ),
    **dict.fromkeys(("max", "min", "maximum", "minimum"), _extreme),
    **dict.fromkeys(("mm", "mv", "matmul"), _matmul),
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("batch_norm", "_native_batch_norm_legit_no_training"), _batch_norm),
    **dict.fromkeys(
        ("cat", "concat", "concatenate", "stack"),
        lambda call: side_by_side(call.args["tensors"]),
    ),
    "rsub": lambda call: _add(call, "self", "other"),
    "mul": _multiply,
    "div": _divide,
    "addmm": _addmm,
    "linear": lambda call: call.only().bound * _matrix_norm(call.args["weight"]),
    "convolution": lambda call: _convolve(call, call.args["transposed"]),
    "getitem": lambda call: call.only().bound,
}
for _n in (1, 2, 3):
    RULES[f"conv{_n}d"] = functools.partial(_convolve, transposed=False)
    RULES[f"conv_transpose{_n}d"] = functools.partial(_convolve, transposed=True)
    RULES[f"adaptive_max_pool{_n}d"] = _adaptive_max_pool
    for _name in ("max_pool{}d", "max_pool{}d_with_indices"):
        RULES[_name.format(_n)] = functools.partial(_max_pool, count=_n)
    for _name in ("avg_pool", "adaptive_avg_pool", "upsample_nearest", "_upsample_nearest_exact"):
        RULES[f"{_name}{_n}d"] = _nonnegative


MAX_RANK = 4096
_ROUNDING = 1 + 1e-10
_RISING: dict[str, Callable[[dict[str, Any]], bool]] = {
    **dict.fromkeys(
        "relu relu6 tanh hardtanh clamp clamp_min clamp_max log_sigmoid sigmoid hardsigmoid "  # noqa: SIM905
        "softplus celu selu".split(),
        lambda args: True,
    ),
    "leaky_relu": lambda args: args["negative_slope"] >= 0,
    "prelu": lambda args: bool((args["weight"] >= 0).all()),
    "elu": lambda args: min(args["scale"], args["alpha"], args["input_scale"]) >= 0,
}
_KEEP_ROWS = (
    "clone alias detach contiguous dropout view reshape _unsafe_view flatten unflatten squeeze "  # noqa: SIM905
    "unsqueeze".split()
)


def radius(shape: Ellipsoid) -> float:
    return math.hypot(float(spectrum(shape.root, 0)[0]), float(shape.axes.abs().max())) * _ROUNDING


def _whole(root: Tensor) -> Ellipsoid:
    return Ellipsoid(root, root.new_zeros(len(root), 1))


def _mapped(matrix: Tensor, shape: Ellipsoid) -> Ellipsoid:
    root = matrix @ shape.root
    return _whole(torch.cat([root, matrix * shape.axes.mT], 1) if shape.axes.any() else root)


def _matrix(name: str, args: dict[str, Any]) -> tuple[str, Any] | None:
    """If the operation multiplies the rows of one argument by a matrix: which, and by what."""
    if name == "linear":
        return "input", args["weight"]
    if name in ("mm", "matmul", "addmm"):
        left, right = list(args)[name == "addmm" :][:2]
        if isinstance(args[right], Tensor) and args[right].ndim == 2:
            return left, on_host(args[right]).mT * args.get("alpha", 1)
    return None


def _activated(shape: Ellipsoid) -> Ellipsoid | None:
    """The ellipsoid after slopes in [0, 1]. Its longest axis stays, and the others near it.

    A squared axis s becomes `top**2 / (2 * top - s)`. Outside the root's span all axes are equal,
    so only the root's own small eigenproblem is solved.
    """
    root, axes = shape
    if axes.ne(axes[0]).any():
        root, axes = _whole(torch.cat([root, axes[:, 0].diag()], 1))
    if min(root.shape) > MAX_RANK:
        return None
    if root.shape[1] > len(root):
        root = torch.linalg.qr(root.mT, "r").R.mT
    values, vectors = torch.linalg.eigh(root.mT @ root)
    ball = axes[0].square()
    top = (values[-1] + ball).clamp_min(1e-300) * _ROUNDING
    room = 2 - ball / top
    root = root @ vectors * (room * (room - values / top)).rsqrt()
    return Ellipsoid(root * _ROUNDING, (top / room).sqrt().expand_as(axes) * _ROUNDING)


def _first(value: Any) -> Any:
    """A batch norm gives its statistics too."""
    return value[0] if isinstance(value, tuple) else value


def shape_after(name: str, call: Call) -> Ellipsoid | None:
    """The ellipsoid of the call's result, if one is known. The call's own rule has accepted it."""
    args, result = call.args, _first(call.result)
    varying = [key for key, value in args.items() if isinstance(value, Varying)]
    if len(varying) != 1 or not isinstance(result, Tensor) or not result.ndim * result.numel():
        return None
    source = args[varying[0]]
    if (product := _matrix(name, args)) and product[0] == varying[0] and product[1].ndim == 2:
        matrix = on_host(product[1])
        known = source.shape
        return _whole(matrix * source.bound) if known is None else _mapped(matrix, known)
    shape: Ellipsoid | None = source.shape
    before = _first(source.value)
    if shape is None or (result.numel(), result.shape[-1]) != (before.numel(), len(shape[0])):
        return None
    if name == "getitem" and result is before:
        return shape
    if name in _KEEP_ROWS or (name in ("add", "sub") and varying == ["self"]):
        return shape
    if "batch_norm" in name and result.ndim == 2:
        gain = 1.0 if args["weight"] is None else on_host(args["weight"])
        return shape.times((gain / (on_host(args["running_var"]) + args["eps"]).sqrt())[:, None])
    if name in _RISING and _RISING[name](args) and (shape := _activated(shape)):
        slope = SLOPES[name]
        return shape.times(slope(args) if callable(slope) else slope)
    return None
