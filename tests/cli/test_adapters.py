import json
import re
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from commanding import refused, run
from torch import nn
from transformers import MixtralConfig, MixtralForCausalLM
from versions import needs

from normparam import soup

pytestmark = pytest.mark.usefixtures("scratch")


def base():
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(9, 12), "conv": nn.Conv2d(4, 10, 3), "head": nn.Linear(12, 3)}
    layers |= {name: nn.Linear(12, 14) for name in ("q", "v")}
    return nn.ModuleDict(layers | {"inner": nn.ModuleDict({"q": nn.Linear(12, 14)})})


def save(folder, build=base, kind=peft.LoraConfig, **settings):
    model = peft.get_peft_model(build(), kind(**{"target_modules": ["q"]} | settings))
    torch.manual_seed(sum(map(ord, folder)))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)


def merged(folder, build=base):
    return peft.PeftModel.from_pretrained(build(), folder).merge_and_unload().state_dict()


def check(shares, build=base):
    states = {folder: merged(folder, build) for folder in shares}
    for key, value in merged("out", build).items():
        expected = sum(share * states[folder][key] for folder, share in shares.items())
        torch.testing.assert_close(value, expected, atol=1e-5, rtol=0)


ALL = {"target_modules": ["q", "v", "embed", "conv"], "modules_to_save": ["head"]}


@pytest.mark.parametrize(
    "settings",
    [
        [{"r": 2}, {"r": 2}, {"r": 2}],
        [
            {"r": 2, "lora_alpha": 5, **ALL},
            {"r": 3, "use_rslora": True, "init_lora_weights": "gaussian", **ALL},
            {"rank_pattern": {"^q": 1, "conv": 2}, "alpha_pattern": {"inner.q": 3}, **ALL},
        ],
        [
            {"target_modules": "q"},
            {"target_modules": ["v", "embed"]},
            {"target_modules": "inner.q"},
        ],
        [{"r": rank, "lora_bias": True} for rank in (1, 2, 3)],
        [{"r": rank, "bias": "all"} for rank in (1, 2, 3)],
        [{"kind": peft.IA3Config, "feedforward_modules": []}] * 3,
    ],
)
def test_the_merged_mean_is_the_mean_of_the_merged(settings):
    for folder, own in zip("abc", settings, strict=True):
        save(folder, **own)
    run("average", "a", "b", "c", "--weights", "1,2,5", "-o", "out")
    check({"a": 1 / 8, "b": 2 / 8, "c": 5 / 8})


@pytest.mark.filterwarnings("ignore::UserWarning")
@needs("transformers", "5", "its Mixtral has no stacked experts")
def test_stacked_experts():
    def build():
        torch.manual_seed(0)
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
        return MixtralForCausalLM(
            MixtralConfig(
                vocab_size=9, hidden_size=8, intermediate_size=6, num_hidden_layers=1, **heads
            )
        )

    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    for folder, rank in (("a", 1), ("b", 2)):
        save(folder, build, r=rank, target_modules=[], target_parameters=targets)
    run("average", "a", "b", "-o", "out")
    check({"a": 0.5, "b": 0.5}, build)


def test_a_lower_rank_is_the_best_one_and_says_what_it_lost():
    save("a", r=3, target_modules="q")
    save("b", r=4, lora_alpha=3, target_modules="q")
    printed = run("average", "a", "b", "--rank", 2, "-o", "out")
    start = base().q.weight.detach()
    mean = (merged("a")["q.weight"] + merged("b")["q.weight"]) / 2 - start
    u, values, vh = torch.linalg.svd(mean)
    torch.testing.assert_close(merged("out")["q.weight"] - start, u[:, :2] * values[:2] @ vh[:2])
    lost = float(re.search(r"Rank 2 loses ([\d.]+)%", printed)[1])
    assert lost == pytest.approx(100 * float(values[2:].norm() / values.norm()), rel=0.01)
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2


@pytest.mark.parametrize("names", [("lora_A", "lora_B"), ("lora_down", "lora_up")])
def test_lone_files_keep_their_rank(names):
    down, up = (f"q.{name}.weight" for name in names)
    a, b = torch.randn(2, 5), torch.randn(6, 2)
    for file, state in {"a": (a, b), "minus": (-a, -b), "other": (a.flip(1), b.flip(0))}.items():
        safetensors.torch.save_file(dict(zip((down, up), state, strict=True)), file)
    run("average", "a", "minus", "-o", "out.safetensors")
    mean = safetensors.torch.load_file("out.safetensors")
    assert mean[down].shape == a.shape
    torch.testing.assert_close(mean[up] @ mean[down], b @ a)
    assert "--rank 2 to accept that" in refused("average", "a", "other", "-o", "x")
    assert "keeps its rank" in refused("average", "a", "other", "-o", "x", "--rank", 3)
    assert "Rank 2 loses" in run("average", "a", "other", "-o", "x", "--rank", 2)


def test_lone_files_must_agree_in_the_configs_beside_them():
    save("a", lora_alpha=1)
    save("b", lora_alpha=2)
    paths = [f"{folder}/adapter_model.safetensors" for folder in "ab"]
    assert "lora_alpha=2" in refused("average", *paths, "--rank", 8, "-o", "out.safetensors")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "not linear"),
        ({"kind": peft.LoHaConfig}, "not linear"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"modules_to_save": ["head"]}, "modules_to_save"),
    ],
)
def test_what_has_no_exact_mean_is_refused(settings, message):
    save("a")
    save("b", **settings)
    assert message in refused("average", "a", "b", "-o", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 3}, "its config says 3"),
        ({"r": 0}, "its config says 0"),
        ({"lora_alpha": "8"}, "lacks a usable"),
        ({"rank_pattern": {"(": 2}}, "lacks a usable"),
        ({"base_model_name_or_path": "other"}, "base_model_name_or_path"),
    ],
)
def test_a_config_that_does_not_fit(change, message):
    save("a")
    save("b")
    path = Path("b/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change), "utf-8-sig")
    assert message in refused("average", "a", "b", "-o", "out")


def test_a_soup_of_adapters_or_of_quantized_weights_is_told():
    models = [peft.get_peft_model(base(), peft.LoraConfig(target_modules="q")) for _ in "ab"]
    soup(models)
    models[1].base_model.model.q.lora_A.default.weight.data.neg_()
    with pytest.warns(UserWarning, match="one factor of an adapter"):
        soup(models)
    models = [nn.Linear(2, 2) for _ in "ab"]
    for code, model in enumerate(models):
        model.register_buffer("qweight", torch.full((2, 2), code, dtype=torch.int8))
    with pytest.raises(ValueError, match="before quantizing"):
        soup(models)
