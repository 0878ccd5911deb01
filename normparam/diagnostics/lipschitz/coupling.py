"""Bounding consecutive Linear layers together (ECLipsE-Fast: Xu and Sivaranjani, 2024).

A change in a value lies in a ball, whose radius is its bound. After a Linear layer it lies in an
ellipsoid too: each row along the last axis is `R @ e`, where all the rows' `e` together are no
longer than the change in the model's input. An activation that never falls keeps part of that
shape, and the next layer gains from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normparam.diagnostics.lipschitz.slopes import SLOPES, Call, Ellipsoid, Varying
from normparam.linalg.exact import spectrum
from normparam.linalg.matrix import on_host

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
