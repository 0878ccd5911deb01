"""Spectral normalization of a convolution as an operator on its input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from normparam._checks import check_count
from normparam._torch.layer_class import base_class
from normparam.linalg.conv_geometry import Axis, Geometry, smallest_input
from normparam.linalg.spec import NormSpec
from normparam.spectral.layer import has_stock_conv_forward
from normparam.spectral.norm import FIXED, Method, Norm


def geometry_of(layer: Any, sizes: Sequence[int]) -> Geometry:
    """How a convolution layer reads inputs of `sizes` (0 for any)."""
    axes = []
    for at, size in enumerate(sizes):
        kernel, dilation = layer.kernel_size[at], layer.dilation[at]
        if isinstance(layer.padding, str):
            total = dilation * (kernel - 1) if layer.padding == "same" else 0
        else:
            total = 2 * layer.padding[at]
        padding = (total // 2, total - total // 2, layer.output_padding[at])
        axes.append(Axis(kernel, layer.stride[at], dilation, *padding, size))
    return Geometry(tuple(axes), layer.groups, layer.padding_mode, layer.transposed)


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
        block_size: how many input-shaped vectors the power method tracks.

    >>> from torch.nn.utils.parametrize import register_parametrization
    >>> conv = register_parametrization(nn.Conv2d(3, 8, 3), "weight", ConvSpectralNorm(32))

    Reference: Sedghi et al., "The Singular Values of Convolutional Layers", 2019.
    """

    _fixed = FIXED | {"input_size": _check_sizes}

    def __init__(
        self,
        input_size: int | Sequence[int] | None = None,
        target: float | Literal["current"] = 1.0,
        *,
        method: Method = "certified",
        clip: bool = False,
        learnable: bool = False,
        block_size: int = 4,
        n_power_iterations: int = 1,
        auto_advance: bool = True,
    ) -> None:
        super().__init__(
            target, clip, learnable, method, block_size, n_power_iterations, auto_advance
        )
        self.input_size = input_size
        self._check_method()

    def _check_method(self) -> None:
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
        geometry = geometry_of(layer, sizes)
        least = tuple(smallest_input(axis, geometry) for axis in geometry.axes)
        if any(0 < size < needed for size, needed in zip(sizes, least, strict=True)):
            raise ValueError(f"input_size={sizes} is too small for {label}. Pass at least {least}.")
        return self.spec._replace(conv=geometry)

    def forward(self, weight: Tensor) -> Tensor:
        if not self.bound:
            raise ValueError(
                "ConvSpectralNorm reads its geometry from the layer. Pass it to "
                "register_parametrization directly."
            )
        return super().forward(weight)

    def extra_repr(self) -> str:
        return f"input_size={self.input_size}, {super().extra_repr()}"
