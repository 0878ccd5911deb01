import copy
import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from commanding import refused, run, written
from oracles import assert_same, plain_mlp, train
from tokenizers import Tokenizer, models
from torch import nn
from torch.nn.utils import parametrizations
from transformers import (
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

from normparam import SN, ModelAverage, ScaledLR, apply_spectral_norm
from normparam.checkpoints import blending, files, writing
from normparam.checkpoints.files import atomic_folder

pytestmark = pytest.mark.usefixtures("scratch")
STEPS = (50, 100, 900, 1000)


def gpt(seed, width=8):
    torch.manual_seed(seed)
    sizes = {"n_positions": 6, "n_embd": width, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, bos_token_id=0, eos_token_id=0, **sizes))


def as_pickles(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")


SAVERS = {
    "whole": lambda model, folder: model.save_pretrained(folder),
    "sharded": lambda model, folder: model.save_pretrained(folder, max_shard_size=2000),
    "unlike shards": lambda model, folder: model.save_pretrained(
        folder, max_shard_size=1500 + 400 * len(folder) % 1000
    ),
    "pickled": as_pickles,
}


def a_run(save=SAVERS["whole"], dtype=torch.float32):
    for step in STEPS:
        folder = f"run/checkpoint-{step}"
        save(gpt(step).to(dtype), folder)
        words = Tokenizer(models.WordLevel({"?": 0, "hi": 1}, "?"))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "trainer_state.json"):
            Path(folder, name).write_text("{}")
    save(gpt(0), "run")


def check(shares, folder="out", dtype=torch.float32, **options):
    states = {step: gpt(step).to(dtype).state_dict() for step in shares}
    model, report = GPT2LMHeadModel.from_pretrained(
        folder, output_loading_info=True, dtype="auto", **options
    )
    assert not any(report.values())
    for key, value in model.state_dict().items():
        expected = sum(share * states[step][key].double() for step, share in shares.items())
        torch.testing.assert_close(
            value, expected.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-8
        )


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_the_last_checkpoints_of_a_run(save):
    a_run(save)
    printed = run("average", "run", "--last", 3, "-o", "out")
    check(dict.fromkeys(STEPS[1:], 1 / 3))
    taken = [line.split()[1] for line in printed.splitlines() if line.startswith("  ")]
    assert taken == [f"run/checkpoint-{step}" for step in STEPS[1:]]
    assert "Left out: optimizer.pt, rng_state_0.pth" in printed
    assert AutoTokenizer.from_pretrained("out").convert_tokens_to_ids("hi") == 1
    names = {path.name for path in Path("out").iterdir() if not path.name.startswith("model")}
    expected = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert names - {"generation_config.json", "special_tokens_map.json"} == expected


def test_the_mix():
    a_run()
    typed = sorted(Path("run").glob("checkpoint-*"))  # 100, 1000, 50, 900
    run("average", *typed, "--ema", 0.5, "-o", "ema")
    check({50: 1 / 8, 100: 1 / 8, 900: 1 / 4, 1000: 1 / 2}, "ema")
    run("average", *typed, "--weights", "1,2,0,5", "-o", "typed")
    check({100: 1 / 8, 1000: 2 / 8, 900: 5 / 8}, "typed")
    run("average", "run", "--last", 2, "--weights", "1,3", "-o", "run/mean")
    check({900: 1 / 4, 1000: 3 / 4}, "run/mean")
    run("average", "run", "--last", 1, "-o", "out.pt")
    assert_same(written(), safetensors.torch.load_file("run/checkpoint-1000/model.safetensors"))
    assert "layout: plain" in run("inspect", "run/checkpoint-50")


def test_bfloat16_is_summed_in_float32_and_variants_keep_their_name():
    a_run(lambda m, f: m.save_pretrained(f, max_shard_size=1000, variant="bf16"), torch.bfloat16)
    run("average", "run", "-o", "out")
    check(dict.fromkeys(STEPS, 1 / 4), dtype=torch.bfloat16, variant="bf16")


def test_no_more_than_a_shard_is_read_or_written_at_once():
    a_run()
    reading = mock.patch.object(
        blending.Input, "read", autospec=True, side_effect=blending.Input.read
    )
    with (
        mock.patch.object(writing, "MAX_SHARD", 2000),
        mock.patch.object(files, "save", wraps=files.save) as save,
        reading as read,
    ):
        run("average", "run", "-o", "out")
    check(dict.fromkeys(STEPS, 1 / 4))
    sizes = [sum(v.nbytes for v in call.args[0].values()) for call in save.call_args_list]
    assert sum(sizes) > 3 * 2000 >= 3 * max(sizes)
    assert read.call_count == len(STEPS) * len(sizes)


def test_what_does_not_fit_leaves_nothing(tmp_path):
    a_run()
    for arguments, message in [
        (["run", "--last", 5], "4 checkpoints, not 5"),
        (["run", "--ema", 1], "under 1"),
        (["run", "--ema", 0.5, "--weights", "1,1,1,1"], "Pass one of them"),
        (["run", "--rank", 2], "for LoRA adapters"),
        (["run", "--last", 2, "--weights", "1,1,1"], "3 weights for 2"),
        (["run", "walk"], "walk does not exist"),
    ]:
        assert message in refused("average", *arguments, "-o", "out")
    gpt(0, width=4).save_pretrained("run/checkpoint-900")
    assert "checkpoint-900/model.safetensors does not match" in refused("average", "run", "-o", "o")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_which_folder_may_be_replaced():
    a_run(SAVERS["sharded"])
    for output in ("run", ".", "run/checkpoint-50/mean"):
        assert "overlaps" in refused("average", "run", "-o", output, "--force")
    Path("out").mkdir(0o700)
    run("average", "run", "-o", "out")
    assert "--force" in refused("average", "run", "-o", "out")
    with mock.patch.object(files, "save", side_effect=OSError("disk full")):
        refused("average", "run", "--last", 1, "-o", "out", "--force")
    check(dict.fromkeys(STEPS, 1 / 4))
    run("average", "run", "--last", 1, "-o", "out", "--force")
    check({1000: 1})
    assert Path("out").stat().st_mode & 0o777 == 0o700
    Path("out/notes.txt").touch()
    assert "holds notes.txt" in refused("average", "run", "-o", "out", "--force")


def test_an_index_that_hides_a_tensor_is_refused():
    gpt(0).save_pretrained("in", max_shard_size=2000)
    index = Path("in/model.safetensors.index.json")
    listed = json.loads(index.read_text())
    del listed["weight_map"]["transformer.ln_f.bias"]
    index.write_text(json.dumps(listed))
    assert "does not list" in refused("average", "in", "-o", "out")
    index.unlink()
    assert "no index" in refused("average", "in", "-o", "out")


def test_a_key_takes_one_subfolder():
    for step in (1, 2):
        for seed, part in enumerate(["unet", "unet_ema"]):
            gpt(10 * step + seed).save_pretrained(f"run/checkpoint-{step}/{part}")
    run("average", "run", "--key", "unet_ema", "-o", "out")
    check({11: 0.5, 21: 0.5})
    assert "--key: unet, unet_ema." in refused("average", "run", "--key", "ema", "-o", "x")
    run("fold", "run/checkpoint-1", "out.pt", "--key", "unet")
    assert_same(written()["transformer.wte.weight"], gpt(10).transformer.wte.weight)


def llama(folder, seed, words=20, tied=False):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=words, num_hidden_layers=1, tie_word_embeddings=tied, **sizes)
    (model := LlamaForCausalLM(config)).save_pretrained(folder)
    table = Tokenizer(models.WordLevel({f"w{at}": at for at in range(words)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=table).save_pretrained(folder)
    return model.state_dict()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("tied", "words"), [(True, 20), (False, 22), (True, 22)])
def test_a_tied_head_and_appended_tokens(order, tied, words):
    base, tuned = llama("a", 0, tied=tied), llama("b", 1, words)
    run("average", *"ab"[::order], "--weights", "1,3"[::order], "-o", "out")
    model, report = LlamaForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    for key, value in model.state_dict().items():
        rows = len(base[key])
        expected = torch.cat([(base[key] + 3 * tuned[key][:rows]) / 4, tuned[key][rows:]])
        torch.testing.assert_close(value, expected)
    assert len(AutoTokenizer.from_pretrained("out")) == words


def test_a_child_called_module_keeps_its_name():
    for value, folder in enumerate("ab"):
        Path(folder).mkdir()
        state = {"block.module.weight": torch.full((2,), float(value))}
        safetensors.torch.save_file(state, f"{folder}/model.safetensors")
    run("average", "a", "b", "-o", "out")
    found = safetensors.torch.load_file("out/model.safetensors")
    assert_same(found, {"block.module.weight": torch.full((2,), 0.5)})


def test_two_models_that_appended_other_tokens_are_refused():
    for folder in "ab":
        llama(folder, 0, 21)
    path = Path("b/tokenizer.json")
    path.write_text(path.read_text().replace("w20", "other"))
    assert "Token 20 is 'w20' in a, but 'other' in b" in refused("average", "a", "b", "-o", "out")


def under(*members):
    def wrap(layer):
        for member in members:
            nn.utils.parametrize.register_parametrization(layer, "weight", copy.deepcopy(member))
        return layer

    return wrap


@pytest.mark.filterwarnings("ignore:.*norm estimate", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        *(nn.utils.spectral_norm, parametrizations.spectral_norm),
        *(nn.utils.weight_norm, parametrizations.weight_norm),
        *(under(SN()), under(ScaledLR(), SN(target=2.0)), under(SN(), ScaledLR())),
        *(under(SN(method="certified")), under(SN(target=0.2, clip=True))),
    ],
)
def test_normalized_layers_keep_their_layout_and_apply_the_mean(wrap):
    layers, x = [wrap(nn.Linear(5, 4)).eval() for _ in range(3)], torch.randn(6, 5)
    for name, layer in zip("ab", layers, strict=False):
        Path(name).mkdir()
        torch.save(layer.state_dict(), f"{name}/pytorch_model.bin")
    run("average", "a", "b", "-o", "out")
    layers[2].load_state_dict(safetensors.torch.load_file("out/model.safetensors"))
    torch.testing.assert_close(layers[2](x), (layers[0](x) + layers[1](x)) / 2)


def test_a_layout_that_cannot_hold_the_mean_is_refused():
    for name in "ab":
        Path(name).mkdir()
        state = {"weight": torch.randn(4, 4), "u0": torch.randn(1, 4), "sv0": torch.ones(1)}
        safetensors.torch.save_file(state, f"{name}/model.safetensors")
    assert "cannot hold the mean" in refused("average", "a", "b", "-o", "out")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
class TestDistributedCheckpoints:
    def test_with_an_optimizer_beside_the_model(self):
        nets = [plain_mlp(seed=seed) for seed in range(2)]
        for step, net in enumerate(nets):
            optimizer = train(net, 2)
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            dcp.save({"app": state}, checkpoint_id=f"run/step-{step}")
        with mock.patch.object(pickle, "load", side_effect=AssertionError):
            line = refused("average", "run", "-o", "out")
        assert "unrestricted pickle" in line
        assert "--trust-dcp" in line
        run("average", "run", "-o", "out", "--trust-dcp")
        first, second = (net.state_dict() for net in nets)
        torch.testing.assert_close(
            safetensors.torch.load_file("out/model.safetensors"),
            {key: (first[key] + second[key]) / 2 for key in first},
        )
        next(Path("run/step-1").glob("*.distcp")).unlink()
        assert "lacks a .distcp" in refused("fold", "run/step-1", "out.pt", "--trust-dcp")

    def test_as_the_trainer_writes_them_under_fsdp(self):
        for step in STEPS[:2]:
            folder, model = f"run/checkpoint-{step}", gpt(step)
            dcp.save({"model": model.state_dict()}, checkpoint_id=f"{folder}/pytorch_model_fsdp_0")
            shutil.copytree(f"{folder}/pytorch_model_fsdp_0", f"{folder}/optimizer_0")
            model.config.save_pretrained(folder)
        run("average", "run", "-o", "out", "--trust-dcp")
        check(dict.fromkeys(STEPS[:2], 1 / 2))
        assert {path.name for path in Path("out").iterdir()} == {"config.json", "model.safetensors"}

    def test_of_a_model_average(self):
        model = plain_mlp()
        average = ModelAverage(model, 0.5, 0)
        train(model, 3, after=average.update_average)
        dcp.save(average.state_dict(), checkpoint_id="in")
        run("fold", "in", "out.pt", "--key", "averages.0", "--trust-dcp")
        assert_same(written(), average.averaged_state_dict())


def test_an_interrupted_replacement_puts_the_old_folder_back(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "kept").touch()
    rename = Path.rename

    def interrupted(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "out"):
        pass
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "kept"]


def test_a_normalized_folder_opens_as_a_plain_model_without_its_container():
    models = [gpt(seed).eval() for seed in (1, 2)]
    for step, model in enumerate(models):
        apply_spectral_norm(model, exclude=["lm_head", "*.wte"], target="current")
        model.save_pretrained(f"run/checkpoint-{step}")
    run("average", "run", "--no-keep-container", "-o", "out")
    first, second = (gpt(seed).state_dict() for seed in (1, 2))
    expected = {key: (first[key] + second[key]) / 2 for key in first}
    torch.testing.assert_close(GPT2LMHeadModel.from_pretrained("out").state_dict(), expected)
