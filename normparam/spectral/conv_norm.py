"""Spectral normalization of a convolution as an operator on its input."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._checks import check_count, check_positive
from normparam._torch.layer_class import base_class
from normparam._torch.modules import PADDING_LIST, has_stock_conv_forward
from normparam.linalg.constants import release_constants
from normparam.linalg.conv import Axis, Geometry, covers, frequency_grid, per_axis, smallest_input
from normparam.linalg.spec import NormSpec
from normparam.spectral.norm import FIXED, Method, Norm

ATTRIBUTES = ("stride", "dilation", "padding", "output_padding", "groups", "padding_mode")
ATTRIBUTES_READ = (*ATTRIBUTES, "transposed", PADDING_LIST)


def geometry_of(layer: Any, kernel: Sequence[int], sizes: Sequence[int]) -> Geometry:
    """How a convolution layer with this size of kernel reads inputs of `sizes` (0 for any)."""
    count, axes = len(kernel), []
    strides, dilations = per_axis(layer.stride, count), per_axis(layer.dilation, count)
    extras = per_axis(layer.output_padding if layer.transposed else 0, count)
    for at, size in enumerate(sizes):
        if layer.padding_mode != "zeros":  # torch then reads a list of its own, last axis first
            padding = getattr(layer, PADDING_LIST)[2 * (count - 1 - at) :][:2]
        elif isinstance(layer.padding, str):
            total = dilations[at] * (kernel[at] - 1) if layer.padding == "same" else 0
            padding = [total // 2, total - total // 2]
        else:
            padding = [per_axis(layer.padding, count)[at]] * 2
        before, after = padding
        axes.append(Axis(kernel[at], strides[at], dilations[at], before, after, extras[at], size))
    return Geometry(tuple(axes), layer.groups, layer.padding_mode, layer.transposed)


def check_unchanged(layer: Any, known: Geometry) -> None:
    """Raise unless the layer still convolves as it did when it was normalized."""
    kernel, sizes = [a.kernel for a in known.axes], [a.size for a in known.axes]
    if geometry_of(layer, kernel, sizes) != known:
        raise ValueError(
            f"ConvSpectralNorm's bound on this {base_class(layer).__name__} holds only for the "
            f"{', '.join(ATTRIBUTES)} that it was registered with. Call remove_spectral_norm, "
            "change the layer, and register it again."
        )


def _operators(layer: Any) -> list[tuple[NormSpec, Geometry]]:
    specs = [member.spec for member in layer.parametrizations["weight"] if isinstance(member, Norm)]
    return [(spec, spec.conv) for spec in specs if spec.conv is not None]


def _largest_output(axis: Axis) -> int:
    """Of a transposed convolution."""
    span = (axis.size - 1) * axis.stride + axis.reach
    return span - axis.before - axis.after + axis.output_padding


def check_call(layer: Any, input: Tensor, output_size: Sequence[int] | None) -> None:
    """Raise unless the norm holds for this call."""
    for spec, known in _operators(layer):
        check_unchanged(layer, known)
        sizes, own = input.shape[-len(known.axes) :], tuple(axis.size for axis in known.axes)
        # A certificate covers any `output_size`, and the power method only its own.
        is_wider = False
        if output_size is not None and not spec.certified:
            pairs = zip(output_size[-len(own) :], known.axes, strict=False)
            is_wider = any(size > _largest_output(axis) for size, axis in pairs)
        if is_wider or not covers(known, sizes):
            raise ValueError(
                f"{base_class(layer).__name__} was normalized for input_size={own}, which says "
                f"nothing of this call on {tuple(sizes)}. Register ConvSpectralNorm with the "
                "largest size, or certified and with none to cover every size."
            )


def _check_slack(name: str, slack: float | None) -> float | None:
    if slack is not None and not 0.02 <= check_positive(name, slack, ", or None") <= 1:
        raise ValueError(f"{name}={slack!r} is not allowed. Pass 0.02 to 1, such as 0.07, or None.")
    return slack and math.floor(1000 * slack + 1e-6) / 1000  # as it is stored


def _check_sizes(name: str, sizes: int | Sequence[int] | None) -> int | tuple[int, ...] | None:
    if isinstance(sizes, Sequence):
        return tuple(check_count(name, size) for size in sizes)
    return None if sizes is None else check_count(name, sizes)


class ConvSpectralNorm(Norm):
    """Rescale a convolution's kernel so that the layer itself has a given norm.

    `SpectralNorm` normalizes the flattened kernel, whose norm is not the layer's. This reads
    stride, dilation, groups and padding from a Conv or ConvTranspose layer, and normalizes the
    map from input to output.

    Args:
        input_size: the input's spatial size, as one number or one per axis. The layer then
            refuses inputs that the result does not hold for. None covers every size.
        target: as for `SpectralNorm`, and so are the arguments not listed here.
        method: "certified" never exceeds the target. "power" needs `input_size`, and tracks the
            norm from below.
        slack: for speed, let the certified bound exceed the kernel's largest frequency response
            by this share, such as 0.07. By default that is about 0.02 in two dimensions.
        block_size: how many input-shaped vectors the power method tracks.

    >>> from torch.nn.utils.parametrize import register_parametrization
    >>> conv = register_parametrization(nn.Conv2d(3, 8, 3), "weight", ConvSpectralNorm(32))

    Reference: Sedghi et al., "The Singular Values of Convolutional Layers", 2019.
    """

    _fixed = FIXED | {"input_size": _check_sizes, "slack": _check_slack}

    def __init__(
        self,
        input_size: int | Sequence[int] | None = None,
        target: float | Literal["current"] = 1.0,
        *,
        method: Method = "certified",
        slack: float | None = None,
        clip: bool = False,
        learnable: bool = False,
        block_size: int = 4,
        n_power_iterations: int = 1,
        auto_advance: bool = True,
    ) -> None:
        super().__init__(
            target, clip, learnable, method, block_size, n_power_iterations, auto_advance
        )
        self.input_size, self.slack = input_size, slack
        self._check_method()

    def _check_method(self) -> None:
        if self.slack is not None and self.method == "power":
            raise ValueError('slack is for a certificate. Leave it out, or use method="certified".')
        if self.input_size is None and self.method == "power":
            raise ValueError(
                'method="power" follows the convolution at one size. Pass input_size, or use '
                'method="certified".'
            )

    def _spec_for(self, layer: nn.Module, name: str, weight: Tensor, label: str) -> NormSpec:
        self._check_method()
        if name != "weight" or not has_stock_conv_forward(base_class(layer)) or weight.is_complex():
            raise TypeError(
                f"{label} is not the real-valued kernel of a Conv or ConvTranspose layer with "
                "torch's own forward, so its operator is unknown. Use SpectralNorm."
            )
        count = weight.ndim - 2
        sizes = self.input_size
        if not isinstance(sizes, Sequence):
            sizes = (sizes or 0,) * count
        if len(sizes) != count:
            raise ValueError(
                f"input_size={sizes} does not suit {label}. Pass its {count} spatial sizes, "
                "without batch or channels."
            )
        geometry = geometry_of(layer, weight.shape[2:], sizes)
        least = tuple(smallest_input(axis, geometry) for axis in geometry.axes)
        if any(0 < size < needed for size, needed in zip(sizes, least, strict=True)):
            raise ValueError(f"input_size={sizes} is too small for {label}. Pass at least {least}.")
        frequency_grid(geometry, self.slack)  # which refuses a slack that it cannot keep
        return self.spec._replace(conv=geometry, slack=self.slack)

    def forward(self, weight: Tensor) -> Tensor:
        if not self.bound:
            raise ValueError(
                "ConvSpectralNorm reads its geometry from the layer. Pass it to "
                "register_parametrization directly."
            )
        return super().forward(weight)

    def check_layer(self, layer: nn.Module) -> None:
        if self.spec.conv is not None:
            check_unchanged(layer, self.spec.conv)

    def attach_to(self, plist: ParametrizationList, originals: Sequence[Tensor]) -> None:
        super().attach_to(plist, originals)
        if not self.spec.certified:  # its step's constants are several times the size of its state
            weakref.finalize(self, release_constants)

    def extra_repr(self) -> str:
        slack = f", slack={self.slack}" if self.slack else ""
        return f"input_size={self.input_size}, {super().extra_repr()}{slack}"
