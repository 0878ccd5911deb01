"""A tanh RNN that reads MNIST digits a row at a time, with its recurrent weight normalized.

At a target of 1 the state forgets too fast to learn well; 1.5 lets it remember.
"""

from __future__ import annotations

import argparse

import digits
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from tqdm import trange

from normparam import SN


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--target", type=float, default=1.5)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    images, labels = digits.load()
    rows = images[:, 0]

    rnn, head = nn.RNN(28, 64, batch_first=True), nn.Linear(64, 10)
    register_parametrization(rnn, "weight_hh_l0", SN(args.target))

    optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()], 2e-3)
    for _ in trange(args.steps, desc="Training"):
        chosen = torch.randint(4000, (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(rnn(rows[chosen])[1][0]), labels[chosen]).backward()
        nn.utils.clip_grad_norm_(rnn.parameters(), 1.0)
        optimizer.step()
    accuracy = (head(rnn(rows[4000:])[1][0]).argmax(1) == labels[4000:]).float().mean()
    norm = digits.true_norm(rnn.weight_hh_l0)
    print(f"Held-out accuracy {accuracy:.3f}; true norm {norm:.5f} for a target of {args.target}")


if __name__ == "__main__":
    main()
