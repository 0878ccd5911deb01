from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from commanding import run
from oracles import plain_mlp, train

from normparam import ModelAverage, fold, schedules

diffusers = pytest.importorskip("diffusers", reason="run make test-peers")
pytestmark = pytest.mark.usefixtures("scratch")
BLOCKS = {"block_out_channels": [4], "norm_num_groups": 2, "layers_per_block": 1}
BLOCKS |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}


def unet(seed):
    torch.manual_seed(seed)
    return diffusers.UNet2DModel(8, attention_head_dim=2, **BLOCKS)


def check(model):
    first, second = unet(1).state_dict(), unet(2).state_dict()
    torch.testing.assert_close(model.state_dict(), {k: (first[k] + second[k]) / 2 for k in first})


@pytest.mark.parametrize("variant", [None, "ema"])
@pytest.mark.parametrize("size", [4000, "1GB"])
def test_pipelines(size, variant):
    for step in (1, 2):
        pipeline = diffusers.DDPMPipeline(unet(step), diffusers.DDPMScheduler())
        pipeline.save_pretrained(f"run/checkpoint-{step}", max_shard_size=size, variant=variant)
    run("average", "run", "-o", "out")
    check(diffusers.DDPMPipeline.from_pretrained("out", variant=variant).unet)


def test_the_folders_of_its_training_scripts():
    for step in (1, 2):
        for name in ("unet", "unet_ema"):
            unet(step).save_pretrained(f"run/checkpoint-{step}/{name}", safe_serialization=step > 1)
        for name in ("optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
            Path(f"run/checkpoint-{step}/{name}").touch()
    run("average", "run", "-o", "out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["unet", "unet_ema"]
    check(diffusers.UNet2DModel.from_pretrained("out", subfolder="unet_ema"))


def conditional():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(attention_head_dim=2, cross_attention_dim=4, **BLOCKS)


def fused(path, prefix="unet", kohya=False):
    model, path = conditional(), Path(path)
    path = path / "pytorch_lora_weights.safetensors" if path.is_dir() else path
    if kohya:
        pipeline = diffusers.StableDiffusionPipeline
        state, alphas = pipeline.lora_state_dict(path.parent, weight_name=path.name)
        pipeline.load_lora_into_unet(state, alphas, model)
    else:
        model.load_lora_adapter(path.parent, prefix=prefix, weight_name=path.name)
    model.fuse_lora()
    model.unload_lora()
    return model.state_dict()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("output", ["out", "out.safetensors"])
@pytest.mark.parametrize("kind", ["plain", "metadata", "unprefixed", "training", "kohya"])
def test_its_lora_files(kind, output):
    for folder, rank in (("a", 1), ("b", 2)):
        config = peft.LoraConfig(r=rank, target_modules=["to_q"], init_lora_weights=False)
        (model := conditional(), torch.manual_seed(rank), model.add_adapter(config))
        state = peft.get_peft_model_state_dict(model)
        if kind == "unprefixed":
            model.save_lora_adapter(folder)
        elif kind == "kohya":
            Path(folder).mkdir()
            state = diffusers.utils.convert_state_dict_to_kohya(
                {f"unet.{k}": v for k, v in state.items()}
            )
            state |= {key: torch.tensor(3.0) for key in state if key.endswith(".alpha")}
            safetensors.torch.save_file(state, f"{folder}/pytorch_lora_weights.safetensors")
        else:
            metadata = config.to_dict() if kind == "metadata" else None
            diffusers.StableDiffusionPipeline.save_lora_weights(
                folder, state, unet_lora_adapter_metadata=metadata
            )
        if kind == "training":
            safetensors.torch.save_file(model.state_dict(), f"{folder}/model.safetensors")
    run("average", "a", "b", "-o", output)
    options = None if kind == "unprefixed" else "unet", kind == "kohya"
    first, second, mean = (fused(path, *options) for path in ("a", "b", output))
    assert any(not torch.equal(first[key], second[key]) for key in first)
    torch.testing.assert_close(mean, {k: (first[k] + second[k]) / 2 for k in first})


def test_an_average_goes_on_from_its_ema_model():
    model = plain_mlp()
    theirs = diffusers.EMAModel(model.parameters(), decay=0.5)
    train(model, 12, after=lambda: theirs.step(model.parameters()))
    ours = ModelAverage(model, 0.5, 0)
    ours.load_average(theirs.state_dict())
    train(model, 3, after=lambda: (theirs.step(model.parameters()), ours.update_average()))
    assert ours.num_updates_tracked == 15
    torch.testing.assert_close(list(ours.averaged_model.parameters()), theirs.shadow_params)


def test_the_manuals_recipe_matches_its_ema_model():
    model = plain_mlp()
    theirs = diffusers.EMAModel(model.parameters(), decay=0.6)
    ours = ModelAverage(model, schedules.ramp(0.6), 1)
    train(model, 20, after=lambda: (theirs.step(model.parameters()), ours.update_average()))
    torch.testing.assert_close(list(ours.averaged_model.parameters()), theirs.shadow_params)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_fold_of_an_architecture_with_weight_norm_hooks_reopens(tmp_path):
    sizes = {"encoder_hidden_size": 4, "decoder_channels": 4, "decoder_input_channels": 2}
    model = diffusers.AutoencoderOobleck(**sizes, downsampling_ratios=[2], channel_multiples=[1])
    fold(model).save_pretrained(tmp_path)
    reopened, sound = diffusers.AutoencoderOobleck.from_pretrained(tmp_path), torch.randn(1, 2, 16)
    torch.testing.assert_close(reopened(sound).sample, model(sound).sample)
