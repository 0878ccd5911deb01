"""Small models and runs for transformers' Trainer."""

import copy
from unittest import mock

import peft
import torch
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import PartialState
from oracles import mlp
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

TEXT = torch.randint(20, (48, 6), generator=torch.Generator().manual_seed(0))
LABELS = TEXT.index_fill(1, torch.tensor(0), -100)
DATA = [{"input_ids": x, "labels": y} for x, y in zip(TEXT, LABELS, strict=True)]


def gpt():
    torch.manual_seed(0)
    sizes = {"n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, bos_token_id=0, eos_token_id=0, **sizes))


def adapted():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt(), config)


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.stats = mlp(), nn.BatchNorm1d(10)

    def forward(self, input_ids, labels):
        x = self.stats(nn.functional.one_hot(input_ids % 10, 10).sum(1).float())
        return {"loss": (self.net(x) - labels[:, 1:2] / 20).square().mean()}


def whole(state):
    return {k: (v.full_tensor() if hasattr(v, "full_tensor") else v).clone() for k, v in state}


class Trail(TrainerCallback):
    """The live parameters before training and after each step."""

    def __init__(self):
        self.steps = []

    def on_step_end(self, args, state, control, model, **_):
        self.steps.append(whole((k, p.detach()) for k, p in model.named_parameters()))

    on_train_begin = on_step_end

    def ema(self, beta, steps):
        mean = {k: v.double() for k, v in self.steps[0].items()}
        for step in steps:
            mean = {k: beta * v + (1 - beta) * self.steps[step][k] for k, v in mean.items()}
        return {k: v.float() for k, v in mean.items()}


def trainer_for(folder, model, *callbacks, kind=Trainer, given=None, **arguments):
    settings = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = TrainingArguments(str(folder), **settings | arguments)
    given = {"train_dataset": DATA, "eval_dataset": DATA[:8]} | (given or {})
    return kind(model, args, callbacks=list(callbacks), **given)


def loss_of(model, parameters=None):
    if parameters:
        model.load_state_dict(parameters, strict=False)
    return model.eval()(input_ids=TEXT[:8], labels=LABELS[:8])["loss"].item()


def scores(trainer):
    return [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]


def reopened(build, folder):
    if build is adapted:
        return peft.PeftModel.from_pretrained(gpt(), folder)
    return GPT2LMHeadModel.from_pretrained(folder)


def sharding(kind):
    """accelerate offers FSDP only on accelerators, so it is switched on by hand."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["GPT2Block"],
        state_dict_type=kind,
    )

    def build(**arguments):
        accelerator = Accelerator(**arguments)
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = copy.copy(plugin)
        return accelerator

    return mock.patch.object(transformers.trainer, "Accelerator", build)
