"""The written-out derivatives, against autograd on the plain formula."""

import math

import pytest
import torch
from oracles import link, normed, raw
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, jvp, vmap
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

KEY = "parametrizations.weight.original"


def plain_weight(layer, weight):
    """Over the length of the leading vector's image, or the root-mean-square singular value."""
    matrix, vector = weight.flatten(1), link(layer).vectors[0]
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    along, floor = (vector / vector.norm() @ matrix).norm(), matrix.norm() / math.sqrt(len(matrix))
    return 1.5 * weight / torch.maximum(along, floor)


def plain(layer, x, weight=None):
    run = functional.linear if isinstance(layer, nn.Linear) else functional.conv2d
    return run(x, plain_weight(layer, raw(layer) if weight is None else weight), layer.bias)


def last(conv):
    return conv.to(memory_format=torch.channels_last)


CASES = {
    "wide": lambda: (nn.Linear(14, 11), torch.randn(3, 14)),
    "tall, no bias": lambda: (nn.Linear(11, 14, False), torch.randn(3, 11)),
    "a vector": lambda: (nn.Linear(14, 11), torch.randn(14)),
    "rank 4, strided": lambda: (nn.Linear(14, 11), torch.randn(2, 14, 1, 3).transpose(1, 3)),
    "no rows": lambda: (nn.Linear(14, 11), torch.randn(0, 14)),
    "a large batch": lambda: (nn.Linear(14, 11), torch.randn(30, 14)),
    "conv": lambda: (nn.Conv2d(4, 11, 2), torch.randn(2, 4, 3, 3)),
    "channels_last": lambda: (last(nn.Conv2d(4, 11, 2)), torch.randn(2, 4, 3, 3)),
    "channels_last, large": lambda: (last(nn.Conv2d(4, 11, 2)), torch.randn(9, 4, 3, 3)),
    "channels_last, tall": lambda: (last(nn.Conv2d(3, 14, 2)), torch.randn(2, 3, 3, 3)),
}


@pytest.fixture(params=[(name, floor) for name in CASES for floor in (False, True)], ids=str)
def case(request):
    """A layer whose state is a little stale; or so stale that the floor decides."""
    name, floor = request.param
    layer, x = CASES[name]()
    normed(layer.double(), target=1.5, auto_advance=False)
    raw(layer).data += 0.02 * torch.randn_like(raw(layer))
    if floor:
        left, _, right = torch.linalg.svd(raw(layer).detach().flatten(1), full_matrices=False)
        link(layer).vectors[0] = left[:, -1] if len(left) <= right.shape[1] else right[-1]
    return layer, x.double().requires_grad_()


def derivatives(run, layer, x):
    inputs = [x, *layer.parameters()]
    output = run(x)
    first = torch.autograd.grad(output.sin().sum(), inputs, retain_graph=True)
    again = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(each.cos().sum() for each in again), inputs)
    (slope,) = torch.autograd.grad(run(x).tanh().sum(), x, create_graph=True)
    return output, first, again, second, torch.autograd.grad(slope.square().sum(), inputs)


def test_values_and_two_derivatives(case):
    layer, x = case
    expected = derivatives(lambda x: plain(layer, x), layer, x)
    torch.testing.assert_close(derivatives(layer, layer, x), expected)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant):
    layer, x = case
    inputs = [x, *layer.parameters()]
    checkpoint(layer, x, use_reentrant=reentrant).sin().sum().backward()
    expected = torch.autograd.grad(plain(layer, x).sin().sum(), inputs)
    torch.testing.assert_close([each.grad for each in inputs], list(expected))


def test_forward_mode_and_vmap(case):
    layer, x = case
    point = raw(layer).detach(), x.detach()
    tangent = tuple(map(torch.randn_like, point))

    def ours(weight, x):
        return functional_call(layer, {KEY: weight}, x)

    def theirs(weight, x):
        return plain(layer, x, weight)

    expected = jvp(theirs, point, tangent)
    torch.testing.assert_close(jvp(ours, point, tangent), expected)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(ours(*map(forward_ad.make_dual, point, tangent)))
        torch.testing.assert_close(tuple(found), expected)
        found = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent[1]))).tangent
    torch.testing.assert_close(found, jvp(lambda x: plain(layer, x), point[1:], tangent[1:])[1])
    many = [
        torch.stack([each, each + change / 9]) for each, change in zip(point, tangent, strict=True)
    ]
    torch.testing.assert_close(vmap(ours)(*many), torch.stack(list(map(theirs, *many))))


def test_batched_gradients(case):
    layer, x = case
    seeds = torch.randn(2, *layer(x).shape, dtype=torch.float64)
    found, expected = (
        torch.autograd.grad(output, [x, raw(layer)], seeds, is_grads_batched=True)
        for output in (layer(x), plain(layer, x))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("forward_inside", [False, True])
def test_autocast(case, forward_inside):
    layer, x = case[0].float(), case[1].detach().float()
    weight = plain_weight(layer, raw(layer))
    run = functional.linear if isinstance(layer, nn.Linear) else functional.conv2d
    with torch.autocast("cpu", enabled=forward_inside):
        outputs = layer(x), run(x, weight, layer.bias)
    assert outputs[0].dtype == outputs[1].dtype
    found, expected = (torch.autograd.grad(each.float().sum(), raw(layer)) for each in outputs)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_an_edit_of_the_output_in_place(case):
    layer, x = case
    found, expected = (
        torch.autograd.grad(output.relu_().sin().sum(), [x, raw(layer)])
        for output in (layer(x), plain(layer, x))
    )
    torch.testing.assert_close(found, expected)
