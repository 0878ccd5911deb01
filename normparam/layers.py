"""Three layers whose widely copied originals break under DataParallel."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normparam._checks import check_count

__all__ = ["CompactBilinearPooling", "CountSketch", "MultiScaleDiscriminator"]


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        check_count(name, size)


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


NormLayer = Callable[[int], nn.Module]


def _one_scale(
    channels: int, width: int, depth: int, norm_layer: NormLayer | None
) -> nn.Sequential:
    layers = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    channels = width
    for n in range(1, depth + 1):
        wider = width * min(2**n, 8)
        conv = nn.Conv2d(channels, wider, 4, 1 if n == depth else 2, 1)
        layers += [conv, norm_layer(wider) if norm_layer else nn.Identity(), nn.LeakyReLU(0.2)]
        channels = wider
    return nn.Sequential(*layers, nn.Conv2d(channels, 1, 4, 1, 1))


def _rename_old_keys(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Earlier checkpoints spell `model_<i>` as `model<i>`, or as `model` for a single scale."""
    for key in list(state):
        if old := re.match(rf"{re.escape(prefix)}model(\d*)\.", key):
            state[f"{prefix}model_{old[1] or 0}.{key[old.end() :]}"] = state.pop(key)


class MultiScaleDiscriminator(nn.Module):
    """BicycleGAN's discriminator. It returns a list of score maps, finest scale first.

    Args:
        input_nc: the input's channels.
        ndf: the finest scale's base width. Each further scale has half the width and size.
        n_layers: normalized convolutions per scale.
        norm_layer: builds a norm from a channel count. None for no norm.
        num_D: how many scales.

    >>> import torch
    >>> [tuple(m.shape) for m in MultiScaleDiscriminator(3, 4, num_D=2)(torch.ones(1, 3, 256, 256))]
    [(1, 1, 30, 30), (1, 1, 14, 14)]

    Reference: Zhu et al., "Toward Multimodal Image-to-Image Translation", 2017.
    """

    def __init__(
        self,
        input_nc: int,
        ndf: int = 64,
        n_layers: int = 3,
        norm_layer: NormLayer | None = nn.BatchNorm2d,
        num_D: int = 1,
    ) -> None:
        super().__init__()
        check_sizes(input_nc=input_nc, ndf=ndf, n_layers=n_layers, num_D=num_D)
        widths = [round(ndf / 2**scale) for scale in range(num_D)]
        if widths[-1] < 1:
            raise ValueError(
                f"ndf={ndf} leaves scale {num_D - 1} no channel. Raise ndf or lower num_D."
            )
        self.input_nc, self.n_layers, self.num_D = input_nc, n_layers, num_D
        for scale, width in enumerate(widths):
            self.add_module(f"model_{scale}", _one_scale(input_nc, width, n_layers, norm_layer))
        nn.Module.register_load_state_dict_pre_hook(self, _rename_old_keys)

    def forward(self, input: Tensor) -> list[Tensor]:
        least = (3 * 2**self.n_layers - 1) * 2 ** (self.num_D - 1) + 1
        if input.ndim < 3 or input.shape[-3] != self.input_nc or min(input.shape[-2:]) < least:
            raise ValueError(
                f"The input has shape {tuple(input.shape)}. Pass images of {self.input_nc} "
                f"channels and at least {least} pixels a side, or lower n_layers or num_D."
            )
        maps = []
        for scale in range(self.num_D):
            if scale:
                input = nn.functional.avg_pool2d(input, 3, 2, 1, count_include_pad=False)
            maps.append(getattr(self, f"model_{scale}")(input))
        return maps
