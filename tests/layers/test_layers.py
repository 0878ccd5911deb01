import itertools

import pytest
import torch
from oracles import assert_same, data_parallel, snapshot
from torch import nn

from normparam import ModelAverage, audit, soup
from normparam.layers import CompactBilinearPooling, CountSketch, MultiScaleDiscriminator

LAYERS = {
    "sketch": (lambda: CountSketch(6, 5), (4, 6)),
    "pooling": (lambda: CompactBilinearPooling(6, 6, 5, dim=1), (4, 6, 2, 2)),
    "discriminator": (
        lambda: MultiScaleDiscriminator(1, 4, 1, nn.InstanceNorm2d, 2),
        (4, 1, 12, 12),
    ),
}


def last(output):
    return output[-1] if isinstance(output, list) else output


@pytest.fixture(params=LAYERS.values(), ids=LAYERS)
def case(request):
    return request.param[0](), torch.randn(request.param[1])


def test_sketch_against_a_loop():
    sketch, x, expected = CountSketch(7, 3), torch.randn(2, 7), torch.zeros(2, 3)
    for i in range(7):
        expected[:, sketch.h[i]] += sketch.s[i] * x[:, i]
    torch.testing.assert_close(sketch(x), expected)


@pytest.mark.parametrize("size", [1, 7, 8])
@pytest.mark.parametrize("dim", [-1, 1])
def test_pooling_against_the_outer_product(size, dim):
    pool = CompactBilinearPooling(4, 5, size, dim=dim)
    x, y, expected = torch.randn(2, 3, 4), torch.randn(2, 3, 5), torch.zeros(2, 3, size)
    a, b = pool.sketch1, pool.sketch2
    for i, j in itertools.product(range(4), range(5)):
        expected[..., (a.h[i] + b.h[j]) % size] += a.s[i] * b.s[j] * x[..., i] * y[..., j]
    torch.testing.assert_close(
        pool(x.movedim(-1, dim), y.movedim(-1, dim)), expected.movedim(-1, dim)
    )
    assert list(pool.state_dict()) == ["sketch1.h", "sketch1.s", "sketch2.h", "sketch2.s"]


def test_pooling_gradients_and_empty_batches():
    pool = CompactBilinearPooling(4, 4, 5)
    assert torch.autograd.gradcheck(pool, torch.randn(2, 4).double().requires_grad_())
    assert pool(torch.ones(0, 4)).shape == (0, 5)


def test_the_discriminators_structure():
    model = MultiScaleDiscriminator(3, 6, 4, num_D=2)
    convs = [(m.out_channels, m.stride[0]) for m in model.model_1 if isinstance(m, nn.Conv2d)]
    assert convs == [(3, 2), (6, 2), (12, 2), (24, 2), (24, 1), (1, 1)]
    x = torch.randn(2, 3, 96, 96)
    pooled = nn.AvgPool2d(3, 2, 1, count_include_pad=False)(x)
    torch.testing.assert_close(model(x), [model.model_0(x), model.model_1(pooled)])


@pytest.mark.parametrize(("old", "scales"), [("model_{}", 2), ("model{}", 2), ("model", 1)])
def test_the_discriminator_loads_each_spelling(old, scales):
    source, model = (MultiScaleDiscriminator(1, 4, 1, num_D=scales) for _ in range(2))
    state = {f"0.{old.format(key[6])}{key[7:]}": v for key, v in source.state_dict().items()}
    assert f"0.{old.format(0)}.3.running_mean" in state
    nn.Sequential(model).load_state_dict(state)
    assert_same(snapshot(model), snapshot(source))


def test_audit_replicas_and_vmap(case):
    layer, x = case
    assert audit(layer, x).ok
    torch.testing.assert_close(data_parallel(layer, x, pick=last), last(layer(x)))
    torch.testing.assert_close(
        last(torch.vmap(layer)(torch.stack([x, 2 * x])))[1], last(layer(2 * x))
    )


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.slow
def test_compile(case):
    layer, x = case
    torch.testing.assert_close(torch.compile(layer, fullgraph=True)(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(case, dtype):
    layer, x = case
    expected = last(layer(x))
    output = last(layer.to(dtype)(x.to(dtype)))
    assert output.dtype == dtype
    assert (output - expected).norm() < (1e-6 + 3 * torch.finfo(dtype).eps) * expected.norm()


def test_a_sketch_is_never_blended():
    first, second = CountSketch(40, 9), CountSketch(40, 9)
    with pytest.raises(ValueError, match="has no mean"):
        soup([first, second])
    assert_same(snapshot(soup([first, first])), snapshot(first))
    average = ModelAverage(first, 0.5, 0)
    first.load_state_dict(second.state_dict())
    average.update_average()
    assert_same(snapshot(average.averaged_model), snapshot(second))


def test_a_blended_sketch_is_refused_on_load():
    sketch = CountSketch(3, 2)
    before = snapshot(sketch)
    with pytest.raises(RuntimeError, match="not a sign"):
        sketch.load_state_dict({"h": 1 - before["h"], "s": before["s"] / 2})
    assert_same(snapshot(sketch), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CountSketch(0, 2), "input_size"),
        (lambda: CountSketch(2, 2, h=[0, 2]), "0 to 1"),
        (lambda: CountSketch(2, 2, h=[0, 0.5]), "integers"),
        (lambda: CountSketch(2, 2, h=[0]), "one index per input"),
        (lambda: CountSketch(2, 2, s=[1, 0]), "not a sign"),
        (lambda: CountSketch(2, 2)(torch.ones(2, 1)), "2 features"),
        (lambda: CompactBilinearPooling(2, 3, 4)(torch.ones(2)), "3 features"),
        (lambda: CompactBilinearPooling(2, 3, 4.5), "output_size"),
        (lambda: MultiScaleDiscriminator(3, 1, num_D=3), "no channel"),
        (lambda: MultiScaleDiscriminator(1, 2, num_D=2)(torch.ones(2, 1, 46, 46)), "47 pixels"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_smallest_image_that_the_message_names_works():
    assert MultiScaleDiscriminator(1, 2, num_D=2)(torch.ones(2, 1, 47, 47))[1].shape == (2, 1, 1, 1)
