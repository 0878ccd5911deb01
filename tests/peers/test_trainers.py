"""Trainers that are built on transformers', each with the callback and without it."""

import os
import re
import shutil

import pytest
import torch
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from oracles import assert_same
from test_transformers_unchanged import BETAS, OURS, TIMES, Witness, compare, theirs
from tokenizers import Tokenizer, models, pre_tokenizers
from trainer_runs import gpt, trainer_for

from normparam.transformers import ModelAverageCallback

trl, datasets, st = (
    pytest.importorskip(name, reason="run make test-peers")
    for name in ("trl", "datasets", "sentence_transformers")
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(?!normparam)")
WORDS = ["end", *"abcdefghijklmnopqrs"]
SETTINGS = {
    **{"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2},
    **{"learning_rate": 0.02, "use_cpu": True, "bf16": False, "disable_tqdm": True},
}


def texts(seed, count=16):
    rows = torch.randint(1, 20, (count, 2), generator=torch.Generator().manual_seed(seed))
    return ["".join(f" {WORDS[at]}" for at in row) for row in rows]


def tokenizer():
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "end"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"eos_token": "end", "pad_token": "end"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def sft(folder, callbacks):
    data = datasets.Dataset.from_dict({"text": [f"{text} end" for text in texts(0)]})
    args = trl.SFTConfig(str(folder), **SETTINGS)
    given = {"train_dataset": data, "eval_dataset": data, "callbacks": callbacks}
    return trl.SFTTrainer(gpt(), args, processing_class=tokenizer(), **given)


def dpo(folder, callbacks):
    rows = {name: texts(seed) for seed, name in enumerate(["prompt", "chosen", "rejected"])}
    rows = {name: [f"{t} end" if name != "prompt" else t for t in v] for name, v in rows.items()}
    data, args = datasets.Dataset.from_dict(rows), trl.DPOConfig(str(folder), **SETTINGS)
    given = {"train_dataset": data, "eval_dataset": data, "callbacks": callbacks}
    return trl.DPOTrainer(gpt(), gpt(), args, processing_class=tokenizer(), **given)


def sentences(folder, callbacks):
    from sentence_transformers.sentence_transformer import evaluation, losses, modules

    torch.manual_seed(0)
    model = st.SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer(), embedding_dim=8)])
    rows = {"a": texts(0), "b": texts(1), "score": torch.rand(16).tolist()}
    data = datasets.Dataset.from_dict(rows)
    return st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(str(folder), **SETTINGS),
        train_dataset=data,
        eval_dataset=data,
        loss=losses.CosineSimilarityLoss(model),
        evaluator=evaluation.EmbeddingSimilarityEvaluator(*rows.values()),
        callbacks=callbacks,
    )


def outcome(folder, make, *callbacks):
    trainer = make(folder, [witness := Witness(), *callbacks])
    trainer.train()
    trainer.save_model(folder / "final")
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    shutil.rmtree(folder)
    return trainer, witness, files


@pytest.mark.parametrize(
    ("make", "own"),
    [(sft, "mean_token_accuracy"), (dpo, "rewards/margins"), (sentences, "spearman_cosine")],
)
def test_the_run_is_unchanged_and_each_metric_has_its_twin(tmp_path, make, own):
    _, plain, their_files = outcome(tmp_path / "run", make)
    trainer, seen, files = outcome(tmp_path / "run", make, ModelAverageCallback(BETAS))
    assert_same(seen.trail, plain.trail)
    assert seen.events == plain.events
    assert [name for name in sorted(files) if not OURS.search(name)] == sorted(their_files)
    for name, data in their_files.items():  # the other two hold times and twins
        assert files[name] == data or name.endswith(("trainer_state.json", "README.md")), name
    assert [name for name in files if re.search(r"average.*README", name)] == []
    row = [row for row in trainer.state.log_history if "eval_loss" in row][-1]
    for mean, twin in zip(seen.means[4], ["average", "average-1"], strict=True):
        oracle = make(tmp_path / twin, [])
        oracle.model.load_state_dict(mean, strict=False)
        oracle.evaluate()
        expected = {
            key.replace("eval_", f"eval_{twin}_"): value
            for key, value in theirs(oracle.state.log_history[-1]).items()
            if key.startswith("eval_") and "num_tokens" not in key and not TIMES.search(key)
        }
        assert f"eval_{twin}_{own}" in expected
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def under_zero(rank, folder, mode):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    from deepspeed.comm import torch as backend

    backend.build_shm_op = lambda: None  # it would compile an extension
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    sizes = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")

    def run(folder, new):
        AcceleratorState._reset_state(reset_partial_state=True)
        options = {"deepspeed": {"zero_optimization": {"stage": 2}, **sizes}, "use_cpu": False}
        trainer = trainer_for(folder, gpt(), *new(), save_only_model=True, **options)
        trainer.train()
        assert trainer.is_deepspeed_enabled
        return trainer

    compare(folder, run, mode)


@pytest.mark.parametrize("mode", ["default", "average"])
def test_deepspeed_zero_2(ranks, tmp_path, mode):
    ranks.run(under_zero, tmp_path / "run", mode)
