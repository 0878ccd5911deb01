"""A convolution at one input size, as a linear map that power iteration can follow."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from normparam.linalg.constants import constants
from normparam.linalg.conv_geometry import Axis, Geometry, sources
from normparam.linalg.estimate import Sigma, direction, longer
from normparam.linalg.matrix import peak_of, probes, working_dtype

_CONV = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSE = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)


def input_shape(kernel: Tensor, geometry: Geometry) -> tuple[int, ...]:
    """One input's shape: channels, then space."""
    channels = kernel.shape[0] if geometry.transposed else kernel.shape[1] * geometry.groups
    return (channels, *[axis.size for axis in geometry.axes])


@constants
def _copied(axis: Axis, mode: str, device: torch.device) -> Tensor:
    return torch.tensor(sources(axis, mode, axis.size), device=device)


def _split(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The leading eight bits of each entry, and the rest."""
    high = tensor.bfloat16().to(tensor.dtype).nan_to_num(0.0, 0.0, 0.0)
    return high, tensor - high


class Convolution:
    """An `Operator` whose row vectors are flattened inputs."""

    def __init__(self, kernel: Tensor, geometry: Geometry) -> None:
        self.kernel = kernel.to(working_dtype(kernel.dtype))
        self.geometry = geometry

    def _slide(self, images: Tensor, transposed: bool) -> Tensor:
        axes = self.geometry.axes
        return (_TRANSPOSE if transposed else _CONV)[len(axes) - 1](
            images,
            self.kernel,
            stride=[axis.stride for axis in axes],
            dilation=[axis.dilation for axis in axes],
            groups=self.geometry.groups,
        )

    def _margins(self, sign: int) -> list[int]:
        """Zero padding (or cropping, for sign -1) in the order that `pad` takes."""
        return [
            sign * margin
            for axis in self.geometry.axes[::-1]
            for margin in (axis.before, axis.after - axis.output_padding)
        ]

    def forward(self, block: Tensor) -> Tensor:
        geometry = self.geometry
        images = block.reshape(-1, *input_shape(self.kernel, geometry))
        if geometry.transposed:
            return functional.pad(self._slide(images, True), self._margins(-1)).flatten(1)
        mode = "constant" if geometry.mode == "zeros" else geometry.mode
        return self._slide(functional.pad(images, self._margins(1), mode), False).flatten(1)

    def image(self, row: Tensor) -> Tensor:
        # cuDNN takes TF32 by default. It cannot round a bfloat16, and what is left over is small.
        rows, kernels = torch.cat(_split(row)), _split(self.kernel)
        first, second = (Convolution(each, self.geometry).forward(rows) for each in kernels)
        return (first + second).sum(0, keepdim=True)

    def back(self, block: Tensor) -> Tensor:
        geometry, axes = self.geometry, self.geometry.axes
        if geometry.transposed:
            sizes = [
                (a.size - 1) * a.stride + a.reach - a.before - a.after + a.output_padding
                for a in axes
            ]
            images = functional.pad(block.reshape(len(block), -1, *sizes), self._margins(1))
            return self._slide(images, False).flatten(1)
        spans = [axis.size + axis.before + axis.after - axis.reach for axis in axes]
        sizes = [span // axis.stride + 1 for span, axis in zip(spans, axes, strict=True)]
        unread = [span % axis.stride for span, axis in zip(spans, axes, strict=True)]
        images = self._slide(block.reshape(len(block), -1, *sizes), True)
        images = functional.pad(images, [n for extra in unread[::-1] for n in (0, extra)])
        if geometry.mode == "zeros":
            return functional.pad(images, self._margins(-1)).flatten(1)
        for index, axis in enumerate(axes):
            zeros = torch.zeros_like(images.narrow(2 + index, 0, axis.size))
            images = zeros.index_add(2 + index, _copied(axis, geometry.mode, images.device), images)
        return images.flatten(1)

    def peak(self) -> Tensor:
        return peak_of(self.kernel)


def power_conv_estimate(kernel: Tensor, geometry: Geometry, vectors: Tensor) -> Sigma:
    """The gain on the leading vector, floored by the gain on a fixed one. Both are lower bounds."""
    dtype = working_dtype(kernel.dtype)
    unit = peak_of(kernel.to(dtype))
    fixed = probes(1, math.prod(input_shape(kernel, geometry)), dtype, kernel.device)
    pair = torch.cat([direction(vectors, dtype), direction(fixed, dtype)])
    gains = Convolution(kernel.to(dtype) / unit, geometry).forward(pair)
    return Sigma(longer(gains[0], gains[1])[0], unit)
