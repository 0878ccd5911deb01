"""Reading a convolution layer's geometry, and holding the layer to the one that was normalized."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from normparam._torch.layer_class import base_class
from normparam._torch.modules import PADDING_LIST
from normparam._torch.runtime import when_traced
from normparam.linalg.conv_geometry import Axis, Geometry, covers, per_axis
from normparam.linalg.spec import NormSpec
from normparam.spectral.base import Parametrization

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


def _operators(layer: Any) -> list[tuple[Parametrization, NormSpec, Geometry]]:
    members = [m for m in layer.parametrizations["weight"] if isinstance(m, Parametrization)]
    pairs = [(member, member.stored_action()) for member in members]
    return [(m, s, s.conv) for m, s in pairs if isinstance(s, NormSpec) and s.conv is not None]


@when_traced  # so that compiled code warns once, and has no break
def _tell_of_other_size(label: str, sizes: tuple[int, ...]) -> None:
    warnings.warn(
        f"{label} is normalized for input_size={sizes}, and now runs on another size, where its "
        'norm differs. For a bound at every size, use ConvSpectralNorm(method="certified").',
        stacklevel=2,
    )


def check_call(layer: Any, input: Tensor, output_size: object) -> None:
    """Raise unless a certificate holds for this call. The power method promises none, and warns."""
    for member, spec, known in _operators(layer):
        check_unchanged(layer, known)
        sizes, own = input.shape[-len(known.axes) :], tuple(axis.size for axis in known.axes)
        if covers(known, sizes) and (spec.certified or output_size is None):
            continue
        if spec.certified:
            raise ValueError(
                f"{base_class(layer).__name__} was normalized for input_size={own}, which says "
                f"nothing of this input's {tuple(sizes)}. Register ConvSpectralNorm with that "
                "size, or with none to cover every size."
            )
        if is_compiling() or member.follower.is_first_other_size(member):
            _tell_of_other_size(member.label, own)
