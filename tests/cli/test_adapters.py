import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
from commanding import refused, run
from torch import nn
from transformers import MixtralConfig, MixtralForCausalLM
from versions import needs

from normparam import soup
from normparam.checkpoints.adapter_configs import LoraScales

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
@pytest.mark.parametrize("experts", [2, 3, 4])
@pytest.mark.parametrize("linear", [False, True])
def test_stacked_experts(experts, linear):
    def build():
        torch.manual_seed(0)
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": experts}
        return MixtralForCausalLM(
            MixtralConfig(
                vocab_size=9, hidden_size=8, intermediate_size=6, num_hidden_layers=1, **heads
            )
        )

    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    targets = {"target_modules": [], "target_parameters": stacks}
    for folder, rank in (("a", 1), ("b", 2)):
        save(folder, build, r=rank, **{"target_modules": "all-linear"} if linear else targets)
    run("average", "a", "b", "-o", "out")
    check({"a": 0.5, "b": 0.5}, build)


def test_a_pattern_for_an_attention_layer_covers_its_output_projection():
    def build():
        torch.manual_seed(0)
        return nn.ModuleDict({"attn": nn.MultiheadAttention(8, 2), "q": nn.Linear(8, 8)})

    for folder in "ab":
        save(folder, build, r=2, target_modules=["attn", "q"], alpha_pattern={"attn": 32})
    run("average", "a", "b", "-o", "out")
    check({"a": 0.5, "b": 0.5}, build)


def test_adapters_from_two_versions_of_peft():
    for folder in "ab":
        save(folder)
    config = json.loads((path := Path("a/adapter_config.json")).read_text())
    later = ("qalora_group_size", "megatron_core", "peft_version", "lora_bias", "use_qalora")
    path.write_text(json.dumps({k: v for k, v in config.items() if k not in later}))
    run("average", "a", "b", "-o", "out")
    check({"a": 0.5, "b": 0.5})


def test_the_rank_does_not_pass_the_width():
    for folder in "abcde":
        save(folder, target_modules=["q", "embed", "conv"])
    assert "exact, at rank 12" in run("average", *"abcde", "-o", "out")
    check(dict.fromkeys("abcde", 0.2))


def test_a_pattern_for_each_layer_is_tried_once():
    layers = [f"layers.{n}.q" for n in range(722)]
    ranks = {layer: 1 + n % 3 for n, layer in enumerate(layers)}
    settings = LoraScales({"r": 9, "lora_alpha": 6, "rank_pattern": {"^layers.1.q": 7} | ranks})
    tried = mock.Mock(side_effect=re.Pattern.fullmatch)
    settings._ranks.rules = [
        (SimpleNamespace(fullmatch=functools.partial(tried, pattern)), None, value)
        for pattern, _, value in settings._ranks.rules
    ]
    expected = [ranks[layer] for layer in layers]
    assert [settings._scale(f"model.{layer}").rank for layer in layers] == expected
    assert tried.call_count <= len(layers) + 1
    assert [settings._scale(name).rank for name in ("layers.1.q", "layers_2_q", "q")] == [7, 3, 9]


def test_a_skipped_layer_is_the_newest_adapters():
    save("a", r=2, target_modules=["q", "v", "embed"])
    save("b", r=3, lora_alpha=1, target_modules=["q", "v"])
    run("average", "a", "b", "--skip", "*.v.lora_A.*", "--skip", "*embed*", "-o", "out")
    first, second, mean = map(merged, ("a", "b", "out"))
    for name in ("v.weight", "embed.weight"):
        torch.testing.assert_close(mean[name], second[name])
    torch.testing.assert_close(mean["q.weight"], (first["q.weight"] + second["q.weight"]) / 2)


def test_kohyas_files_across_ranks_and_alphas():
    def update(state, layer):
        up, down = (state[f"{layer}.lora_{side}.weight"].double() for side in ("up", "down"))
        return state[f"{layer}.alpha"].item() / len(down) * up.flatten(1) @ down.flatten(1)

    shapes = {"lora_unet_down_blocks_0_ff_down": ((), ()), "lora_unet_conv": ((3, 3), (1, 1))}
    states = []
    for rank, alpha in ((1, 4), (2, 1), (3, 3)):
        state = {}
        for layer, (taps, ones) in shapes.items():
            state[f"{layer}.lora_down.weight"] = torch.randn(rank, 8, *taps).half()
            state[f"{layer}.lora_up.weight"] = torch.randn(9, rank, *ones).half()
            state[f"{layer}.alpha"] = torch.tensor(alpha).half()
        header = {"sshs_model_hash": "0", "ss_network_dim": str(rank), "ss_base_model": "sd"}
        safetensors.torch.save_file(state, f"style-{rank:06}.safetensors", header)
        states.append(state)
    assert "exact, at rank 6" in run("average", ".", "-o", "out.safetensors")
    mean = safetensors.torch.load_file("out.safetensors")
    for layer in shapes:
        expected = sum(update(state, layer).div(3) for state in states)
        torch.testing.assert_close(update(mean, layer), expected, atol=1e-5, rtol=0)
    header = safetensors.safe_open("out.safetensors", "pt").metadata()
    assert header == {"format": "pt", "ss_network_dim": "6", "ss_base_model": "sd"}


def test_spellings_that_are_mixed_unknown_or_not_linear():
    a, b = torch.randn(2, 5), torch.randn(6, 2)
    for file, names in {"a": ("lora_A", "lora_B"), "b": ("lora_a", "lora_b")}.items():
        torch.save({f"q.{name}.weight": v for name, v in zip(names, (a, b), strict=True)}, file)
    assert "to one format" in refused("average", "a", "b", "-o", "out.pt")
    torch.save(torch.load("b") | {"q.magnitude": torch.ones(6)}, "c")
    assert "not linear" in refused("average", "c", "c", "-o", "out.pt")
    torch.save({"q.lora_left": a, "q.lora_right": b, "flora.weight": a}, "d")
    torch.save({"q.lora_left": -a, "q.lora_right": -b, "flora.weight": a}, "e")
    assert "q.lora_left, q.lora_right look like" in refused("average", "d", "e", "-o", "out.pt")
    run("average", "d", "d", "-o", "out.pt")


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


@pytest.mark.parametrize("outputs", [5, 6])
@pytest.mark.parametrize(
    "names",
    [
        ("lora_A.weight", "lora_B.weight"),
        ("lora_down.weight", "lora_up.weight"),
        ("lora_a.weight", "lora_b.weight"),
        ("lora_A", "lora_B"),
        ("lora_a", "lora_b"),
    ],
)
def test_lone_files_keep_their_rank(names, outputs):
    def turned(factor):
        return factor.T.contiguous() if names[0] == "lora_a" else factor  # as mlx stores them

    down, up = (f"q.{name}" for name in names)
    a, b = torch.randn(2, 5), torch.randn(outputs, 2)
    for file, state in {"a": (a, b), "minus": (-a, -b), "other": (a.flip(1), b.flip(0))}.items():
        safetensors.torch.save_file(dict(zip((down, up), map(turned, state), strict=True)), file)
    run("average", "a", "minus", "-o", "out.safetensors")
    mean = safetensors.torch.load_file("out.safetensors")
    assert turned(mean[down]).shape == a.shape
    torch.testing.assert_close(turned(mean[up]) @ turned(mean[down]), b @ a)
    assert "--rank 2 to accept that" in refused("average", "a", "other", "-o", "x")
    assert "keeps its rank" in refused("average", "a", "other", "-o", "x", "--rank", 3)
    assert "Rank 2 loses" in run("average", "a", "other", "-o", "x", "--rank", 2)


def test_lone_files_must_agree_in_the_configs_beside_them():
    save("a", lora_alpha=1)
    save("b", lora_alpha=2)
    paths = [f"{folder}/adapter_model.safetensors" for folder in "ab"]
    assert "has lora_alpha=1, but b/" in refused(
        "average", *paths, "--rank", 8, "-o", "out.safetensors"
    )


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


def lora_models(**second):
    def make(**options):
        config = peft.LoraConfig(target_modules="q", init_lora_weights=False, **options)
        return peft.get_peft_model(base(), config)

    return [make(), make(**second)]


def test_a_soup_of_adapters_is_exact_or_refused():
    models = lora_models()
    layers = [model.base_model.model.q for model in models]
    x = torch.randn(3, layers[0].in_features)
    layers[1].lora_A.default.weight.data.normal_()
    torch.testing.assert_close(soup(models).base_model.model.q(x), sum(q(x) for q in layers) / 2)
    layers[1].lora_B.default.weight.data.normal_()
    with pytest.raises(ValueError, match=r"factor of an adapter.*normparam average"):
        soup(models)
    with pytest.raises(ValueError, match="scaling"):
        soup(lora_models(lora_alpha=3))
    with pytest.raises(ValueError, match="DoRA"):
        soup(lora_models(use_dora=True)[1:] * 2)


def test_a_soup_of_quantized_weights_is_refused():
    models = [nn.Linear(2, 2) for _ in "ab"]
    for code, model in enumerate(models):
        model.register_buffer("qweight", torch.full((2, 2), code, dtype=torch.int8))
    with pytest.raises(ValueError, match="before quantizing"):
        soup(models)
