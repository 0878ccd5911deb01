"""The mean of two instances of every architecture that three libraries build at a small size.

Each must open in its library, and apply the mean. `pytest -rs` lists those that were not built.
"""

import copy
import inspect
import re
import sys
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from normparam.checkpoints import average

diffusers = pytest.importorskip("diffusers", reason="run make test-peers")
# timm imports torchvision, which would bring another torch. Its models do not use it.
_PARTS = ["", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"]
_STUBS = {f"torchvision{part}": mock.MagicMock() for part in _PARTS}
_STUBS["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (nn.Module,), {})
sys.modules.update(_STUBS)
try:
    timm = pytest.importorskip("timm", reason="run make test-peers")
finally:
    for _name in _STUBS:
        del sys.modules[_name]
pytestmark = [
    pytest.mark.usefixtures("scratch"),
    pytest.mark.filterwarnings("ignore"),
]
MOST = 30 * 10**6
SMALL = {
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|embedding_size|hidden_dim)|dim": 32,
    r".*(intermediate_size|ffn_dim|d_ff|n_inner|ffn_hidden_size|mlp_dim)": 48,
    r"(.*_)?(n_heads?|num_heads|attention_heads|key_value_heads)": 2,
    r"(attention_)?head_dim|d_kv": 16,
    r"(n|num)_(?!feat)(\w+_)?layers?|(en|de)coder_layers|depth": 2,
    r"(n|num)_(local_|routed_)?experts": 8,
    r"(cross|joint)_attention_dim|caption_channels|pooled_projection_dim|text_(embed_)?dim": 32,
}


def shrunk(settings):
    return {
        name: size
        for name, value in settings.items()
        for pattern, size in SMALL.items()
        if type(value) is int and value > size and re.fullmatch(pattern, name)
    }


def small_config(config):
    for name in getattr(config, "sub_configs", ()):
        if getattr(config, name, None) is not None:
            small_config(getattr(config, name))
    for name, size in shrunk(vars(config)).items():
        setattr(config, name, size)
    for name in ("layer_types", "mlp_layer_types"):
        if isinstance(vars(config).get(name), list) and hasattr(config, "num_hidden_layers"):
            setattr(config, name, getattr(config, name)[: config.num_hidden_layers])
    return config


def built(*builders):
    """By the first of these that gives a small model."""
    reason = "it is too large"
    for build in builders:
        try:
            with torch.device("meta"):
                size = sum(value.numel() for value in build().state_dict().values())
            if 0 < size <= MOST:
                return build().eval()
        except Exception as error:
            reason = type(error).__name__
    pytest.skip(f"not built: {reason}")


def perturbed(model):
    other = copy.deepcopy(model)
    for value in other.state_dict(keep_vars=True).values():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            value.data.add_(0.1 * torch.rand_like(value))
    return other


def applied(model):
    """The state dict, with what torch computes in place of a normalized weight's parts."""
    state = {k: v for k, v in model.state_dict().items() if "parametrizations." not in k}
    for path, layer in model.named_modules():
        for name in getattr(layer, "parametrizations", ()):
            state[f"{path}.{name}"] = getattr(layer, name).detach()
        for hook in layer._forward_pre_hooks.values():
            if hasattr(hook, "compute_weight"):
                hook(layer, ())
                for end in ("g", "v", "u", "orig"):
                    state.pop(f"{path}.{hook.name}_{end}", None)
                state[f"{path}.{hook.name}"] = getattr(layer, hook.name).detach()
    return state


def check(mean, first, second):
    mean, first, second = (applied(each.eval()) for each in (mean, first, second))
    assert mean.keys() == first.keys()
    assert not all(torch.equal(first[key], second[key]) for key in first)
    for key, value in mean.items():
        expected = (first[key].double() + second[key].double()) / 2
        noise = 2 * torch.finfo(value.dtype).eps if value.is_floating_point() else 0
        torch.testing.assert_close(
            value.double(), expected, rtol=max(noise, 1e-5), atol=1e-5, equal_nan=True, msg=key
        )


def check_folders(model):
    def opened(folder):
        torch.manual_seed(0)  # for what it does not save
        return type(model).from_pretrained(folder)

    try:
        model.save_pretrained("a")
        perturbed(model).save_pretrained("b")
        inputs = opened("a"), opened("b")
    except Exception as error:
        pytest.skip(f"not built: its library cannot reopen it ({type(error).__name__})")
    assert average(["a", "b"], "mean").warnings == []
    check(opened("mean"), *inputs)


@pytest.mark.parametrize("name", transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES)
def test_transformers(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def build(auto):
        return lambda: auto.from_config(small_config(transformers.AutoConfig.for_model(name)))

    def few_words():
        config = small_config(transformers.AutoConfig.for_model(name))
        text = config.get_text_config()
        text.vocab_size, text.pad_token_id = 99, 0
        return transformers.AutoModel.from_config(config)

    heads = transformers.AutoModelForCausalLM, transformers.AutoModel
    check_folders(built(*map(build, heads), few_words))


@pytest.mark.parametrize(
    "name",
    sorted(
        name
        for name in dir(diffusers.models)
        if inspect.isclass(kind := getattr(diffusers.models, name))
        if issubclass(kind, nn.Module) and hasattr(kind, "from_config")
    ),
)
def test_diffusers(name):
    kind = getattr(diffusers.models, name)
    defaults = {k: v.default for k, v in inspect.signature(kind.__init__).parameters.items()}
    widths = defaults.get("block_out_channels")
    thin = {"block_out_channels": [32] * len(widths)} if isinstance(widths, tuple | list) else {}
    check_folders(built(lambda: kind(**shrunk(defaults), **thin), kind))


@pytest.mark.parametrize("family", timm.list_modules())
def test_timm(family):
    small = re.compile("atto|femto|pico|nano|tiny|xs|small|test|18|b0|_t|_s")
    names = sorted(timm.list_models(module=family), key=lambda name: not small.search(name))
    model = built(*(lambda name=name: timm.create_model(name) for name in names[:8]))
    name, other = model.pretrained_cfg["architecture"], perturbed(model)
    for path, each in (("a.pth.tar", model), ("b.pth.tar", other)):
        state = each.state_dict()
        torch.save({"arch": name, "state_dict": state, "state_dict_ema": dict(state)}, path)
    average(["a.pth.tar", "b.pth.tar"], "mean.pth.tar")
    check(timm.create_model(name, checkpoint_path="mean.pth.tar"), model, other)
