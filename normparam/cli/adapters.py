"""Averaging low-rank adapters. The mean of the products is not the product of the means."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam.checkpoints.mean import first_difference
from normparam.cli.finding import State
from normparam.cli.inputs import Input

Config = dict[str, Any]
Configs = dict[str, Config]
"""peft's settings, by the prefix of the keys that they are for."""

_DOWN = re.compile(r"(?P<layer>.*?)\.?(?P<mark>lora_(embedding_)?A|lora\w*[._]down)(\..*)?", re.S)
_NOT_LINEAR = re.compile(
    r"lora_magnitude_vector|dora_scale|lora_E\b|lora_mid|hada_[wt]|lokr_[wt]|oft_(R|blocks)"
)


class Pair(NamedTuple):
    """The keys of one layer's factors. It adds `scale * up @ down`."""

    layer: str
    down: str
    up: str

    @property
    def bias(self) -> str:
        return self.up.removesuffix("weight") + "bias"


class Merged(NamedTuple):
    tensors: State
    rank: int
    notes: list[str]


def pairs_in(source: Input) -> list[Pair]:
    found = []
    for key in source.like:
        if _NOT_LINEAR.search(key):
            raise ValueError(
                f"{source.path} has {key}. DoRA and its like are not linear in the adapter, so "
                "adapters have no exact mean. Merge each into its model, and average those."
            )
        if match := _DOWN.fullmatch(key):
            mark = match["mark"].replace("_A", "_B").replace("down", "up")
            up = key[: match.start("mark")] + mark + key[match.end("mark") :]
            if up not in source.like:
                raise ValueError(f"{source.path} has {key} but not {up}. Save the whole adapter.")
            found.append(Pair(match["layer"], key, up))
    return found


def _setting(config: Config, name: str, patterns: str, layer: str) -> float:
    for pattern, value in (config.get(patterns) or {}).items():
        if pattern == layer or re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return float(value)
    return float(config[name])


def _rank_and_scale(pair: Pair, rows: int, configs: Configs) -> tuple[int, float]:
    """A stack of experts has `rank` rows for each."""
    prefix = next((prefix for prefix in configs if pair.layer.startswith(prefix)), None)
    if prefix is None:
        return rows, 1.0
    config, layer = configs[prefix], pair.layer.removeprefix(prefix)
    rank = int(_setting(config, "r", "rank_pattern", layer))
    alpha = _setting(config, "lora_alpha", "alpha_pattern", layer)
    if rank < 1 or (rows % rank if config.get("target_parameters") else rows != rank):
        raise ValueError(
            f"{pair.down} has rank {rows}, but its config says {rank}. Use the config that was "
            "saved with it."
        )
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _truncated(up: Tensor, down: Tensor, rank: int) -> tuple[Tensor, Tensor, float, float]:
    """The nearest product of that rank, without forming it; and the squares lost and in all."""
    (left, a), (right, b) = torch.linalg.qr(up), torch.linalg.qr(down.mT)
    u, values, vh = torch.linalg.svd(a @ b.mT, full_matrices=False)
    roots, squares = values[:, :rank].sqrt(), values.square()
    up, down = left @ u[..., :rank] * roots[:, None], roots[..., None] * vh[:, :rank] @ right.mT
    return up, down, float(squares[:, rank:].sum()), float(squares.sum())


def _joined(
    pair: Pair, parts: Iterable[tuple[Input, State, float, Configs]]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The factors side by side, as (experts, out, rank) and (experts, rank, in); and the bias."""
    ups, downs, biases, shapes = [], [], [], []
    for source, state, share, configs in parts:
        if pair.down not in state:
            continue  # an adapter without this layer adds nothing to it
        up, down = state[pair.up].double(), state[pair.down].double()
        if min(up.ndim, down.ndim) < 2 or not 0 < up[0].numel() == len(down):
            raise ValueError(
                f"{pair.up} and {pair.down} of {source.path} do not multiply as matrices, as in a "
                "grouped convolution. Merge each adapter into its model, and average those."
            )
        rank, scale = _rank_and_scale(pair, len(down), configs)
        if not (up.isfinite().all() and down.isfinite().all()):
            raise ValueError(f"{pair.layer} is not finite in {source.path}. Leave that one out.")
        shapes.append({pair.layer: (len(down) // rank, len(up), *down.shape[1:])})
        if difference := first_difference(shapes[0], shapes[-1]):
            raise ValueError(f"{source.path} does not match: {difference}. Use one base model.")
        ups.append(up.reshape(len(up), rank, -1).permute(2, 0, 1) * (share * scale))
        downs.append(down.reshape(len(down) // rank, rank, -1))
        if pair.bias in state:
            biases.append(state[pair.bias].double() * (share * scale))
    return torch.cat(ups, 2), torch.cat(downs, 1), torch.stack(biases).sum(0) if biases else None


def _kept_ranks(sources: Sequence[Input], pairs: Iterable[Pair]) -> dict[Pair, int]:
    """Without a config the scale is unknown. It carries over only while the ranks stay."""
    shapes = [{p.down: s.like[p.down].shape for p in pairs_in(s)} for s in sources]
    for source, own in zip(sources, shapes, strict=True):
        if difference := first_difference(shapes[0], own):
            raise ValueError(
                f"{source.path} does not match the first: {difference}. To average unlike "
                "adapters, pass their folders and write a folder."
            )
    return {pair: shapes[0][pair.down][0] for pair in pairs}


def merge(
    sources: Sequence[Input],
    shares: Sequence[float],
    configs: Sequence[Configs] | None,
    rank: int | None,
) -> Merged:
    """Factors whose product is the mean of the inputs', at a scale of 1 and all of one rank.

    Without `configs` they have the inputs' own ranks and scale. `rank` lets them fall short.
    """
    found = [pairs_in(source) for source in sources]
    likes = {pair: s.like for s, pairs in zip(sources, found, strict=True) for pair in pairs}
    if not likes:
        return Merged({}, 0, [])
    states = [
        source.read(k for p in pairs for k in (p.down, p.up, p.bias) if k in source.like)
        for source, pairs in zip(sources, found, strict=True)
    ]
    parts = list(zip(sources, states, shares, configs or [{}] * len(sources), strict=True))
    if configs is None:
        ranks = _kept_ranks(sources, likes)
        if rank not in (None, max(ranks.values())):
            raise ValueError(
                f"A lone file keeps its rank, {max(ranks.values())}, since its scale is in a "
                "config. For another --rank, pass the adapters' folders and write a folder."
            )
    else:
        ranks = dict.fromkeys(likes, rank or max(_width(pair, parts) for pair in likes))
    tensors, losses = {}, {}
    for pair, width in ranks.items():
        (up, down, bias), like = _joined(pair, parts), likes[pair]
        if up.shape[2] > width:
            up, down, lost, total = _truncated(up, down, width)
        else:
            lost, total = 0.0, float(((up.mT @ up) * (down @ down.mT)).sum())
        losses[pair.layer] = (lost, total)
        # One rank for all layers, since not every loader reads peft's patterns.
        spare = width - up.shape[2]
        up = torch.nn.functional.pad(up, (0, spare)).permute(1, 2, 0).flatten(1)
        down = torch.nn.functional.pad(down, (0, 0, 0, spare)).flatten(0, 1)
        dtype = torch.promote_types(like[pair.down].dtype, torch.float32)
        tensors[pair.down] = down.reshape(-1, *like[pair.down].shape[1:]).to(dtype)
        tensors[pair.up] = up.reshape(*up.shape, *like[pair.up].shape[2:]).to(dtype)
        if bias is not None:
            tensors[pair.bias] = bias.to(dtype)
    return Merged(tensors, max(ranks.values()), _report(losses, max(ranks.values()), rank))


def _width(pair: Pair, parts: Iterable[tuple[Input, State, float, Configs]]) -> int:
    return sum(
        _rank_and_scale(pair, len(state[pair.down]), configs)[0]
        for _, state, _, configs in parts
        if pair.down in state
    )


def _report(losses: Mapping[str, tuple[float, float]], width: int, rank: int | None) -> list[str]:
    def share(lost: float, total: float) -> float:
        return math.sqrt(lost / total) if lost else 0.0

    worst = max(losses, key=lambda layer: share(*losses[layer]))
    overall = share(*(sum(column) for column in zip(*losses.values(), strict=True)))
    loss = (
        f"Rank {width} loses {100 * overall:.3g}% of the mean update (Frobenius norm), and at "
        f"most {100 * share(*losses[worst]):.3g}%, in {worst}."
    )
    if rank is not None:
        return [loss]
    if share(*losses[worst]) > 1e-6:
        raise ValueError(
            f"These are adapters, whose mean needs a higher rank than theirs. {loss} Pass --rank "
            f"{width} to accept that, or pass their folders and write a folder for the exact mean."
        )
    return [f"The adapters' mean is exact, at rank {width}."]
