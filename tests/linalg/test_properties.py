"""Singular-value bounds over shapes, axes, dtypes, scales and spectra, against float64 SVD."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import by_svd, link, normed, sigma, wide
from torch import nn

from normparam import ModelAverage
from normparam.functional import init_state, normalize, power_step

DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
]
SPECTRA = {
    "random": lambda n: torch.rand(n) + 0.01,
    "flat": torch.ones,
    "tied": lambda n: torch.tensor([1.0, 1.0, *[0.3] * n])[:n],
    "nearly tied": lambda n: 1 - 1e-5 * torch.arange(n),
    "rank one": lambda n: torch.eye(n)[0],
    "steep": lambda n: 0.05 ** torch.arange(n),
    "zero": torch.zeros,
}
NONZERO = [name for name in SPECTRA if name != "zero"]


@st.composite
def weights(draw, dtypes=DTYPES, spectra=NONZERO, extreme=True, longest=14):
    shape = draw(st.lists(st.integers(1, longest), min_size=1, max_size=2))
    shape += draw(st.lists(st.integers(1, 3), max_size=2))
    dim = draw(st.integers(-len(shape), len(shape) - 1))
    dtype = draw(st.sampled_from(dtypes))
    torch.manual_seed(draw(st.integers(0, 2**16)))
    rows, columns = shape[dim], math.prod(shape) // shape[dim]
    rank, exact = min(rows, columns), torch.complex128 if dtype.is_complex else torch.float64
    left, right = (torch.linalg.qr(torch.randn(n, rank, dtype=exact)).Q for n in (rows, columns))
    matrix = left * SPECTRA[draw(st.sampled_from(spectra))](rank) @ right.mH
    if extreme:
        scales = [1e-2, 1, 3e4] if dtype == torch.float16 else [1e-20, 1e-3, 1, 1e3, 1e20]
        matrix = matrix * draw(st.sampled_from(scales))
    moved = torch.empty(shape).movedim(dim, 0).shape
    return matrix.reshape(moved).movedim(0, dim).to(dtype).contiguous(), dim


def rounding(weight, dim):
    """What storing the result can change the norm by: half an eps of the Frobenius norm."""
    rank = min(weight.shape[dim], weight.numel() // weight.shape[dim])
    return torch.finfo(weight.dtype).eps / 2 * math.sqrt(rank)


def holder(weight, **options):
    layer = nn.Module()
    layer.weight = nn.Parameter(weight.clone())
    return normed(layer, **options)


targets = st.sampled_from([0.1, 1.0, 2.5])
blocks = st.sampled_from([1, 2, 8])


@given(weights(), targets, blocks)
def test_converged_state_gives_the_target(case, target, block_size):
    weight, dim = case
    state = init_state(weight, dim=dim, block_size=block_size)
    layer = holder(weight, dim=dim, target=target, block_size=block_size)
    for result in (normalize(weight, state, target, dim=dim), layer.weight):
        assert result.dtype == weight.dtype
        assert sigma(result, dim) == pytest.approx(target, rel=1e-5 + rounding(weight, dim))


@pytest.mark.parametrize("spectrum", NONZERO)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_large_weights_converge_iteratively(spectrum, dtype, scale):
    left, right = (torch.linalg.qr(torch.randn(n, 260, dtype=dtype)).Q for n in (260, 300))
    weight = left * SPECTRA[spectrum](260) @ right.mH * scale
    assert sigma(normalize(weight, init_state(weight))) == pytest.approx(1, abs=1e-4)


@given(weights(), targets, st.sampled_from([0, 1e-30, 1, 1e30, math.nan, math.inf, "null"]))
def test_any_state_stays_within_the_floors_bounds(case, target, junk):
    weight, dim = case
    layer = holder(weight, dim=dim, target=target)
    state = link(layer).vectors
    if junk == "null":
        state.copy_(init_state(weight, dim=dim, block_size=99)[-1])
    else:
        state.copy_(torch.randn_like(state) * junk)
    slack = 1e-5 + rounding(weight, dim)
    for result in (normalize(weight, state, target, dim=dim), layer.weight):
        assert result.isfinite().all()
        assert 1 - slack <= sigma(result, dim) / target <= math.sqrt(state.shape[1]) * (1 + slack)


@given(weights(dtypes=DTYPES[2:], longest=100), blocks)
def test_a_step_never_lowers_the_estimate(case, block_size):
    weight, dim = case
    state = init_state(torch.randn_like(weight), dim=dim, block_size=block_size)
    excess = []
    for _ in range(5):
        excess.append(sigma(normalize(weight, state, dim=dim), dim))
        state = power_step(weight, state, dim=dim)
        torch.testing.assert_close(state @ state.mH, torch.eye(len(state), dtype=state.dtype))
    noise = 1e-10 + 16 * torch.finfo(weight.dtype).eps
    assert all(new <= old * (1 + noise) for old, new in itertools.pairwise(excess))


@given(weights(extreme=False, dtypes=DTYPES[1:]), st.sampled_from([-66, -7, 9, 66]))
def test_scale_invariance(case, power):
    weight, dim = case
    expected = wide(weight) / sigma(weight, dim)
    result = holder(weight * 2.0**power, dim=dim).weight
    eps = torch.finfo(weight.dtype).eps
    torch.testing.assert_close(wide(result), expected, atol=1e-12, rtol=eps + 1e-5)


@given(weights(spectra=list(SPECTRA)), st.sampled_from(["power", "certified"]))
def test_clip_leaves_small_weights_alone(case, method):
    weight, dim = case
    target = 1.1 * sigma(weight, dim) + 1e-3
    assert torch.equal(
        holder(weight, dim=dim, target=target, clip=True, method=method).weight, weight
    )


@given(weights(extreme=False), targets)
def test_clip_shrinks_large_weights(case, target):
    weight, dim = case
    result = holder(weight * 400, dim=dim, target=target, clip=True).weight
    assert sigma(result, dim) == pytest.approx(target, rel=1e-5 + rounding(weight, dim))


@given(weights(spectra=["zero"]), st.sampled_from(["power", "certified"]))
def test_a_zero_weight_is_divided_by_one(case, method):
    layer = holder(case[0], dim=case[1], method=method)
    layer.weight.real.sum().backward()
    assert not layer.weight.any()
    gradient = next(layer.parameters()).grad
    torch.testing.assert_close(gradient, torch.ones_like(gradient), atol=1e-3, rtol=0)


@settings(max_examples=40)
@given(
    weights(dtypes=[torch.float64, torch.complex128], extreme=False, longest=3),
    st.sampled_from(["converged", "stale", "floor", "certified"]),
)
def test_first_and_second_derivatives(case, state):
    weight, dim = case
    norm = link(
        holder(weight, dim=dim, target=1.5, method="certified" if state == "certified" else "power")
    )
    if state != "certified":
        # A maximum has a kink at a tie, as an orthogonal matrix's rows are: step off it.
        weight = weight + 0.3 * torch.randn_like(weight)
        vectors = init_state(weight, dim=dim) if state == "converged" else norm.vectors
        norm.vectors.copy_(vectors * (state != "floor"))
    weight.requires_grad_()
    assert torch.autograd.gradcheck(norm, weight, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(norm, weight, check_fwd_over_rev=True, atol=1e-4)


@given(
    weights(dtypes=[torch.float64], spectra=["steep"], extreme=False).filter(
        lambda c: c[0].ndim > 1
    )
)
def test_the_gradient_is_that_of_the_true_norm(case):
    weight, dim = case
    layer, cotangent = holder(weight, dim=dim), torch.randn_like(weight)
    (ours,) = torch.autograd.grad(layer.weight, layer.parameters(), cotangent)
    (expected,) = torch.autograd.grad(by_svd(weight.requires_grad_(), dim), weight, cotangent)
    torch.testing.assert_close(ours, expected)


@given(weights(spectra=list(SPECTRA)), targets)
def test_certified_never_exceeds_the_target_and_is_tight(case, target):
    weight, dim = case
    norm = sigma(holder(weight, dim=dim, target=target, method="certified").weight, dim)
    assert norm <= target
    if weight.any():
        assert norm >= (0.99 - 2 * rounding(weight, dim)) * target


@settings(max_examples=50)
@given(weights(extreme=False), st.floats(0, 1), st.integers(1, 6))
def test_an_averages_norm_is_at_most_the_largest_that_went_in(case, beta, updates):
    weight, dim = case
    layer = holder(weight, dim=dim)
    average, largest = ModelAverage(layer, beta, 0), sigma(layer.weight, dim)
    for _ in range(updates):
        layer.weight = torch.randn_like(weight) * 50
        average.update_average()
        largest = max(largest, sigma(layer.weight, dim))
    bound = largest * (1 + 1e-6 + 2 * rounding(weight, dim))
    assert sigma(average.averaged_model.weight, dim) <= bound


@pytest.mark.parametrize("block_size", [1, 8])
def test_steps_escape_an_invariant_subspace(block_size):
    seen, hidden = torch.randn(40, 40), torch.randn(40, 40)
    state = init_state(torch.block_diag(seen, 0 * hidden), block_size=block_size)
    weight = torch.block_diag(seen, 2 * hidden)
    for _ in range(60 if block_size == 1 else 20):
        state = power_step(weight, state)
    assert sigma(normalize(weight, state)) < 1.01


def test_a_step_recovers_from_ruined_state_and_ignores_a_ruined_weight():
    weight = torch.randn(70, 80)
    good = init_state(weight)
    assert torch.equal(power_step(weight * math.nan, good), good)
    state = good * math.nan
    for _ in range(30):
        state = power_step(weight, state)
    assert sigma(normalize(weight, state)) == pytest.approx(1, abs=1e-4)


def test_state_for_another_weight_is_refused():
    with pytest.raises(ValueError, match="init_state"):
        normalize(torch.ones(4, 5), init_state(torch.ones(3, 5)))
