"""Against libraries too heavy for every run: `make test-peers`."""

import pytest
import torch
from oracles import mlp, sigma
from torch import nn

from normparam import advance, apply_spectral_norm, fold

peft, torchrl = (
    pytest.importorskip(name, reason="run make test-peers") for name in ("peft", "torchrl")
)


def tuned(model):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["2"]))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(10):
        optimizer.zero_grad()
        (model(torch.randn(8, 10)) - 1).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("safe", [False, True])
def test_merging_an_adapter_is_told_to_fold_first(safe):
    model, x = tuned(mlp()), torch.randn(4, 10)
    torch.testing.assert_close(fold(model).merge_and_unload(safe_merge=safe)(x), model(x))
    with pytest.warns(UserWarning, match=r"2\.weight was edited.*fold first"):
        model.merge_and_unload(safe_merge=safe)


def td3():
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ValueOperator
    from torchrl.objectives import SoftUpdate, TD3Loss

    class Critic(nn.Sequential):
        def forward(self, observation, action):
            return super().forward(torch.cat([observation, action], -1))

    critic = Critic(nn.Linear(6, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 1))
    apply_spectral_norm(critic)
    actor = TensorDictModule(nn.Sequential(nn.Linear(4, 2), nn.Tanh()), ["observation"], ["action"])
    loss = TD3Loss(actor, ValueOperator(critic, ["observation", "action"]), bounds=(-1, 1))
    return loss, SoftUpdate(loss, tau=0.05)


def run(loss, update, steps, after):
    from tensordict import TensorDict

    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    for _ in range(steps):
        observation, done = torch.randn(32, 4), torch.zeros(32, 1, dtype=torch.bool)
        following = {
            "observation": torch.randn(32, 4),
            "reward": 5 * observation[:, :1],
            "done": done,
            "terminated": done,
        }
        losses = loss(
            TensorDict(
                {"observation": observation, "action": torch.rand(32, 2), "next": following}, [32]
            )
        )
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"]).backward()
        optimizer.step()
        update.step()
        after()


def worst_critic(loss):
    found = []
    for params in (loss.qvalue_network_params, loss.target_qvalue_network_params):
        for own in params.data.unbind(0):
            with own.to_module(loss.qvalue_network):
                found += [sigma(layer.weight) for layer in loss.qvalue_network.module[::2]]
    return max(found)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchrls_td3_is_told_a_call_that_works():
    loss, update = td3()
    with pytest.warns(UserWarning, match=r"tensors=loss\.qvalue_network_params"):
        run(loss, update, 60, lambda: None)
    assert worst_critic(loss) > 1.1

    def advised():
        advance(loss.qvalue_network, tensors=loss.qvalue_network_params)
        advance(loss.qvalue_network, tensors=loss.target_qvalue_network_params)

    run(loss, update, 10, advised)
    assert worst_critic(loss) < 1.01
