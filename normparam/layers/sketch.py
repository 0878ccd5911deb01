"""Count sketches, and compact bilinear pooling built from two of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normparam.layers.checks import check_sizes


def _indices(h: Tensor | Sequence[int], inputs: int, outputs: int) -> Tensor:
    h = torch.as_tensor(h).detach()
    if h.shape != (inputs,):
        raise ValueError(f"h has shape {tuple(h.shape)}. Pass one index per input: ({inputs},).")
    if not h.is_meta and not ((h == h.long()) & (h >= 0) & (h < outputs)).all():
        raise ValueError(
            f"h holds a value that is no output. Pass integers from 0 to {outputs - 1}."
        )
    return h.to(torch.int64, copy=True)


def _signs(s: Tensor | Sequence[float], inputs: int) -> Tensor:
    s = torch.as_tensor(s).detach()
    if s.shape != (inputs,):
        raise ValueError(f"s has shape {tuple(s.shape)}. Pass one sign per input: ({inputs},).")
    if not s.is_meta and not ((s == 1) | (s == -1)).all():
        raise ValueError("s holds a value that is not a sign, as an EMA can leave. Pass +1 or -1.")
    return s.clone() if s.is_floating_point() else s.to(torch.get_default_dtype())


def _check_loaded(sketch: CountSketch, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    errors: list[str] = rest[-1]
    try:
        if f"{prefix}h" in state:
            state[f"{prefix}h"] = _indices(
                state[f"{prefix}h"], sketch.input_size, sketch.output_size
            )
        if f"{prefix}s" in state:
            state[f"{prefix}s"] = _signs(state[f"{prefix}s"], sketch.input_size)
    except ValueError as error:
        errors.append(f"{prefix}{error}")
        state.update({f"{prefix}h": sketch.h, f"{prefix}s": sketch.s})


class CountSketch(nn.Module):
    """A random projection: `out[j]` is the sum of `s[i] * x[i]` over the i with `h[i] == j`.

    Args:
        input_size: the length of axis `dim` going in.
        output_size: its length coming out.
        h: each input's output index. Uniformly random by default.
        s: each input's sign, +1 or -1. Random by default.
        dim: the axis to project; 1 for NCHW.

    >>> CountSketch(3, 2, h=[0, 1, 0], s=[1, 1, -1])(torch.tensor([5.0, 7.0, 2.0]))
    tensor([3., 7.])

    Reference: Charikar et al., "Finding Frequent Items in Data Streams", 2002.
    """

    never_average = ("h", "s")
    h: Tensor
    s: Tensor

    def __init__(
        self,
        input_size: int,
        output_size: int,
        h: Tensor | Sequence[int] | None = None,
        s: Tensor | Sequence[float] | None = None,
        *,
        dim: int = -1,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, output_size=output_size)
        self.input_size, self.output_size, self.dim = input_size, output_size, dim
        h = torch.randint(output_size, (input_size,)) if h is None else h
        s = torch.randint(2, (input_size,)) * 2 - 1 if s is None else s
        self.register_buffer("h", _indices(h, input_size, output_size))
        self.register_buffer("s", _signs(s, input_size))
        nn.Module.register_load_state_dict_pre_hook(self, _check_loaded)

    def forward(self, x: Tensor) -> Tensor:
        if not -x.ndim <= self.dim < x.ndim or x.shape[self.dim] != self.input_size:
            raise ValueError(
                f"The sketch takes {self.input_size} features on axis {self.dim}, but the input "
                f"has shape {x.shape}. Check input_size, or pass dim=1 for channels first."
            )
        signed = x.movedim(self.dim, -1) * self.s.to(x.dtype)
        zeros = signed.new_zeros(list(signed.shape[:-1]) + [self.output_size])  # noqa: RUF005
        return zeros.index_add(-1, self.h, signed).movedim(-1, self.dim)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, dim={self.dim}"


class CompactBilinearPooling(nn.Module):
    """A count sketch of the outer product of two inputs, found without forming that product.

    It is the circular convolution of the inputs' sketches. Nothing is pooled or normalized.

    Args:
        input1_size: the features of x, with `h1` and `s1` as for `CountSketch`.
        input2_size: the features of y, with `h2` and `s2`.
        output_size: the features coming out.
        dim: the feature axis; 1 for NCHW.

    >>> CompactBilinearPooling(4, 4, 9, dim=1)(torch.ones(2, 4, 5, 5)).shape
    torch.Size([2, 9, 5, 5])

    Reference: Gao et al., "Compact Bilinear Pooling", 2016.
    """

    def __init__(
        self,
        input1_size: int,
        input2_size: int,
        output_size: int,
        h1: Tensor | Sequence[int] | None = None,
        s1: Tensor | Sequence[float] | None = None,
        h2: Tensor | Sequence[int] | None = None,
        s2: Tensor | Sequence[float] | None = None,
        *,
        dim: int = -1,
    ) -> None:
        super().__init__()
        check_sizes(input1_size=input1_size, input2_size=input2_size, output_size=output_size)
        self.output_size, self.dim = output_size, dim
        self.sketch1 = CountSketch(input1_size, output_size, h1, s1, dim=dim)
        self.sketch2 = CountSketch(input2_size, output_size, h2, s2, dim=dim)

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Pool x with y, or with itself."""
        y = x if y is None else y
        dtype = torch.promote_types(x.dtype, y.dtype)
        wide = torch.promote_types(dtype, torch.float32)  # there is no general 16-bit FFT
        first, second = self.sketch1(x.to(wide)), self.sketch2(y.to(wide))
        if first.numel() == 0 or second.numel() == 0:  # the FFT refuses an empty batch
            empty: Tensor = first * second
            return empty.to(dtype)
        # On the last axis: older compilers get the strides of any other FFT wrong.
        first, second = (
            torch.fft.rfft(t.movedim(self.dim, -1).contiguous()) for t in (first, second)
        )
        pooled: Tensor = torch.fft.irfft(first * second, n=self.output_size)
        return pooled.movedim(-1, self.dim).to(dtype)
