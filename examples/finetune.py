"""Fine-tune distilgpt2 on Python's help topics, and compare the last weights with two averages."""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from normparam import checkpoints
from normparam.transformers import ModelAverageCallback

LENGTH = 64


def passages(tokenizer: AutoTokenizer) -> tuple[Tensor, Tensor]:
    """Rows of tokens to train on and to hold out. A paragraph that repeats is kept once."""
    paragraphs = list(
        dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    )
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    held = torch.arange(len(rows)) // 8 % 10 == 9
    return rows[~held], rows[held]


@torch.no_grad()
def loss_on(model: nn.Module, rows: Tensor) -> float:
    batches = rows.to(model.device).split(8)
    return sum(model.eval()(x, labels=x).loss.item() * len(x) for x in batches) / len(rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--schedule", default="constant", help="or linear, the Trainer's default")
    parser.add_argument("--out", type=Path, default=Path("out/finetune"))
    args = parser.parse_args(argv)
    if any(args.out.glob("checkpoint-*")):
        parser.error(f"{args.out} holds an earlier run; delete it or pass another --out")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    train, held = passages(tokenizer)
    losses = {"Before fine-tuning": loss_on(model, held)}

    callback = ModelAverageCallback()
    settings = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=2e-4,
        lr_scheduler_type=args.schedule,
        save_steps=max(args.steps // 10, 1),
        save_total_limit=4,
        save_only_model=True,
        dataloader_pin_memory=False,
    )
    data = [{"input_ids": row, "labels": row} for row in train]
    Trainer(model, settings, train_dataset=data, callbacks=[callback]).train()
    losses["Last checkpoint"] = loss_on(model, held)
    losses["Callback's average"] = loss_on(callback.average.averaged_model, held)

    checkpoints.average(args.out, args.out / "mean", last=4)
    mean = AutoModelForCausalLM.from_pretrained(args.out / "mean").to(model.device)
    losses["Mean of the last 4"] = loss_on(mean, held)
    for name, loss in losses.items():
        print(f"{name}: held-out loss {loss:.3f}")


if __name__ == "__main__":
    main()
