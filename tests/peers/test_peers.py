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
def test_merging_an_adapter_is_refused_and_works_after_fold(safe):
    model, x = tuned(mlp()), torch.randn(4, 10)
    expected = model(x)
    torch.testing.assert_close(fold(model).merge_and_unload(safe_merge=safe)(x), expected)
    with pytest.raises(RuntimeError, match=r"2\.weight is computed.*an adapter.*fold"):
        model.merge_and_unload(safe_merge=safe)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("safe", [False, True])
def test_merging_an_adapter_under_a_current_target_is_exact(safe):
    model, x = tuned(mlp(target="current")), torch.randn(4, 10)
    expected = model(x)
    torch.testing.assert_close(model.merge_and_unload(safe_merge=safe)(x), expected)


def actor_and_critic():
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ValueOperator

    class Critic(nn.Sequential):
        def forward(self, observation, action):
            return super().forward(torch.cat([observation, action], -1))

    critic = Critic(nn.Linear(6, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 1))
    apply_spectral_norm(critic)
    actor = TensorDictModule(nn.Sequential(nn.Linear(4, 2), nn.Tanh()), ["observation"], ["action"])
    return actor, ValueOperator(critic, ["observation", "action"])


def watch(model):
    """A list that gets the norm that each Linear layer applies in each of its calls."""
    seen = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda layer, *_: seen.append(sigma(layer.weight)))
    return seen


def run(loss, steps, after=lambda: None):
    from tensordict import TensorDict
    from torchrl.objectives import SoftUpdate

    optimizer, update = torch.optim.Adam(loss.parameters(), 1e-3), SoftUpdate(loss, tau=0.05)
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
        sum(value for key, value in losses.items() if key.startswith("loss")).backward()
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
def test_torchrls_td3_is_refused_with_a_call_that_works():
    from torchrl.objectives import TD3Loss

    loss = TD3Loss(*actor_and_critic(), bounds=(-1, 1))
    with pytest.raises(RuntimeError, match=r"tensors=loss\.qvalue_network_params"):
        run(loss, 60)

    def advised():
        advance(loss.qvalue_network, tensors=loss.qvalue_network_params)
        advance(loss.qvalue_network, tensors=loss.target_qvalue_network_params)

    advised()
    run(loss, 60, advised)
    assert worst_critic(loss) < 1.02


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchrls_ddpg_and_its_target_stay_at_the_norm():
    from torchrl.objectives import DDPGLoss

    loss = DDPGLoss(*actor_and_critic())
    seen = watch(loss.value_network)
    run(loss, 60)
    assert len(seen) == 60 * 9
    assert max(seen) < 1.02


@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_stable_baselines_targets_stay_at_the_norm(name):
    import stable_baselines3

    options = {"learning_starts": 20, "seed": 0, "policy_kwargs": {"net_arch": [96, 96]}}
    if name == "DQN":
        agent = stable_baselines3.DQN(
            "MlpPolicy", "CartPole-v1", 1e-3, train_freq=1, target_update_interval=100, **options
        )
        trained, target = agent.q_net, agent.q_net_target
    else:
        agent = stable_baselines3.SAC("MlpPolicy", "Pendulum-v1", batch_size=32, **options)
        trained, target = agent.critic, agent.critic_target
    apply_spectral_norm(trained)
    apply_spectral_norm(target)
    seen = watch(target)
    agent.learn(330)
    assert len(seen) > 900
    assert max(seen) < 1.02
