import importlib.util
import os

import pytest
import torch
from oracles import plain_mlp

from normparam import ModelAverage

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="run make test-peers"
)


def under_zero(rank, stage):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", DS_ACCELERATOR="cpu")
    import deepspeed
    from deepspeed.comm import torch as backend

    backend.build_shm_op = lambda: None  # it would compile an extension
    model = plain_mlp()
    early = ModelAverage(model, 0.5, 0)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if stage == 3:
        for call in (
            lambda: ModelAverage(model),
            lambda: ModelAverage(engine),
            early.update_average,
        ):
            with pytest.raises((ValueError, RuntimeError), match="ZeRO-3"):
                call()
        return
    average, expected = ModelAverage(model, 0.5, 0), model[0].weight.detach().clone()
    for _ in range(3):
        engine.backward(engine(torch.randn(4, 10)).square().mean())
        engine.step()
        average.update_average()
        expected = (expected + model[0].weight.detach()) / 2
    assert not torch.allclose(expected, model[0].weight)
    torch.testing.assert_close(average.averaged_model[0].weight, expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_2_is_averaged_and_zero_3_is_refused(ranks, stage):
    ranks.run(under_zero, stage)
