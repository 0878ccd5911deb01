from pathlib import Path

import peft
import pytest
import torch
from commanding import run
from oracles import plain_mlp, train

from normparam import ModelAverage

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


@pytest.mark.parametrize("metadata", [False, True])
def test_its_lora_files(metadata):
    def base():
        torch.manual_seed(0)
        return diffusers.UNet2DConditionModel(attention_head_dim=2, cross_attention_dim=4, **BLOCKS)

    def fused(folder):
        model = base()
        model.load_lora_adapter(
            folder, prefix="unet", weight_name="pytorch_lora_weights.safetensors"
        )
        model.fuse_lora()
        model.unload_lora()
        return model.state_dict()

    for folder, rank in (("a", 1), ("b", 2)):
        config = peft.LoraConfig(r=rank, target_modules=["to_q"], init_lora_weights=False)
        (model := base(), torch.manual_seed(rank), model.add_adapter(config))
        diffusers.StableDiffusionPipeline.save_lora_weights(
            folder,
            peft.get_peft_model_state_dict(model),
            unet_lora_adapter_metadata=config.to_dict() if metadata else None,
        )
    run("average", "a", "b", "-o", "out")
    first, second = fused("a"), fused("b")
    assert any(not torch.equal(first[key], second[key]) for key in first)
    torch.testing.assert_close(fused("out"), {k: (first[k] + second[k]) / 2 for k in first})


def test_an_average_goes_on_from_its_ema_model():
    model = plain_mlp()
    theirs = diffusers.EMAModel(model.parameters(), decay=0.5)
    train(model, 12, after=lambda: theirs.step(model.parameters()))
    ours = ModelAverage(model, 0.5, 0)
    ours.load_average(theirs.state_dict())
    train(model, 3, after=lambda: (theirs.step(model.parameters()), ours.update_average()))
    assert ours.num_updates_tracked == 15
    torch.testing.assert_close(list(ours.averaged_model.parameters()), theirs.shadow_params)
