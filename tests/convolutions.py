"""Convolution layers of every geometry, for property tests."""

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch import nn

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@st.composite
def convolutions(draw, dtypes=(torch.float32, torch.float64)):
    """A layer and an input size that it accepts."""
    count = draw(st.sampled_from([1, 1, 2, 2, 3]))

    def axes(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(count))

    groups = draw(st.integers(1, 2))
    channels = [groups * draw(st.integers(1, 2)) for _ in range(2)]
    kernel, sizes = axes(1, (5, 4, 3)[count - 1]), axes(1, (40, 9, 4)[count - 1])
    options = {
        "stride": axes(1, 3),
        "dilation": axes(1, 3),
        "padding": axes(0, 3),
        "groups": groups,
    }
    if transposed := draw(st.booleans()):
        limits = zip(options["stride"], options["dilation"], strict=True)
        options["output_padding"] = tuple(draw(st.integers(0, max(pair) - 1)) for pair in limits)
    else:
        options["padding_mode"] = draw(
            st.sampled_from(["zeros", "circular", "reflect", "replicate"])
        )
        if draw(st.integers(0, 3)) == 0:
            options.update(stride=1, padding=draw(st.sampled_from(["same", "valid"])))
    torch.manual_seed(draw(st.integers(0, 999)))
    conv = getattr(nn, f"Conv{'Transpose' * transposed}{count}d")(*channels, kernel, **options)
    try:
        assume(conv(torch.zeros(1, channels[0], *sizes)).numel())
    except RuntimeError:
        assume(False)
    # Coherent kernels come nearest to the bound; one that peaks between grid points, too.
    shape, waves = (
        draw(st.sampled_from(["random", "ones", "signs", "wave"])),
        torch.arange(kernel[-1]),
    )
    values = {
        "random": conv.weight,
        "ones": 1,
        "signs": conv.weight.sign(),
        "wave": (waves * 1.3 + 0.4).cos(),
    }
    conv.weight.data.copy_(torch.as_tensor(values[shape]) * draw(st.sampled_from([1e-3, 1, 1e3])))
    return conv.to(draw(st.sampled_from(dtypes))), sizes
