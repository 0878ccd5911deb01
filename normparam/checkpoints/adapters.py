"""Averaging low-rank adapters. The mean of the products is not the product of the means."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from normparam._checks import Argument, Message, listed
from normparam.checkpoints import adapter_configs, vocabularies
from normparam.checkpoints.adapter_configs import Configs, LoraScales, Scale
from normparam.checkpoints.files import about
from normparam.checkpoints.finding import State
from normparam.checkpoints.inputs import Input, Skip
from normparam.checkpoints.report import Report, leave_out
from normparam.weights.lora import MERGE_FIRST, Pair, pairs_in, unknown_factors
from normparam.weights.mean import first_difference


class _Adapter:
    """One input's factors, and what it says of their scale."""

    def __init__(self, source: Input) -> None:
        self.source = source
        with about(source.path):
            self.pairs = dict.fromkeys(pairs_in(source.like))
        self.keys = [key for pair in self.pairs for key in pair.keys if key in source.like]
        self.has_alphas = any(pair.alpha in source.like for pair in self.pairs)
        own = {} if self.has_alphas else adapter_configs.in_file(source, list(self.pairs))
        self.is_self_contained = own is not None
        self.configs = adapter_configs.beside(source) if own is None else own

    def read(self, scaled: bool) -> None:
        """Map the factors. Unless they are to be `scaled`, each counts as having a scale of 1."""
        self.state = self.source.read(self.keys)
        rows = {}
        for pair in self.pairs:
            up, down = pair.factors(self.state)
            if min(up.ndim, down.ndim) < 2 or not 0 < math.prod(up.shape[1:]) == len(down):
                raise ValueError(
                    f"{pair.up} and {pair.down} do not multiply as matrices, as in a grouped "
                    f"convolution. {MERGE_FIRST}"
                )
            rows[pair] = len(down)
        self.scales = {pair: Scale(rank, 1.0) for pair, rank in rows.items()}
        for prefix in sorted(self.configs or {}) if scaled else ():
            own = {pair: rank for pair, rank in rows.items() if pair.layer.startswith(prefix)}
            self.scales |= LoraScales((self.configs or {})[prefix]).scales(prefix, own)
        for pair, rank in rows.items():
            if pair.alpha in self.state:
                self.scales[pair] = Scale(rank, float(self.state[pair.alpha]) / rank)


def _truncated(up: Tensor, down: Tensor, rank: int) -> tuple[Tensor, Tensor, float, float]:
    """The nearest product of that rank, without forming it; and the squares lost and in all."""
    (left, a), (right, b) = torch.linalg.qr(up), torch.linalg.qr(down.mT)
    u, values, vh = torch.linalg.svd(a @ b.mT, full_matrices=False)
    roots, squares = values[:, :rank].sqrt(), values.square()
    up, down = left @ u[..., :rank] * roots[:, None], roots[..., None] * vh[:, :rank] @ right.mT
    return up, down, float(squares[:, rank:].sum()), float(squares.sum())


def _joined(pair: Pair, shares: Mapping[_Adapter, float]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The factors side by side, as (experts, out, rank) and (experts, rank, in); and the bias."""
    ups, downs, biases, shapes = [], [], [], []
    for adapter, share in shares.items():
        path, (rank, scale) = adapter.source.path, adapter.scales[pair]
        up, down = (factor.double() for factor in pair.factors(adapter.state))
        if not (up.isfinite().all() and down.isfinite().all() and math.isfinite(scale)):
            raise ValueError(f"{pair.layer} is not finite in {path}. Leave that one out.")
        shapes.append({pair.layer: (len(down) // rank, len(up), *down.shape[1:])})
        if difference := first_difference(shapes[0], shapes[-1]):
            raise ValueError(f"{path} does not match: {difference}. Use one base model.")
        ups.append(up.reshape(len(up), rank, -1).permute(2, 0, 1) * (share * scale))
        downs.append(down.reshape(len(down) // rank, rank, -1))
        if pair.bias in adapter.state:
            biases.append(adapter.state[pair.bias].double() * (share * scale))
    return torch.cat(ups, 2), torch.cat(downs, 1), torch.stack(biases).sum(0) if biases else None


def _exact_rank(pair: Pair, adapters: Collection[_Adapter]) -> int:
    """The sum of their ranks, which need not pass the layer's width."""
    up, down = pair.factors(next(iter(adapters)).state)
    return min(sum(each.scales[pair].rank for each in adapters), len(up), down[0].numel())


def _stored(pair: Pair, like: State, up: Tensor, down: Tensor, rank: int) -> State:
    """Joined factors, padded to `rank`, in the shapes that `like` has them."""
    spare, (old_up, old_down) = rank - up.shape[2], pair.factors(like)
    up = torch.nn.functional.pad(up, (0, spare)).permute(1, 2, 0).flatten(1)
    down = torch.nn.functional.pad(down, (0, 0, 0, spare)).flatten(0, 1)
    state = {
        pair.down: down.reshape(-1, *old_down.shape[1:]),
        pair.up: up.reshape(*up.shape, *old_up.shape[2:]),
    }
    return {key: value.mT if pair.transposed else value for key, value in state.items()}


class Adapters:
    """The mean of whatever adapters `sources` hold.

    Where their scale is known and can be written, the mean has a scale of 1 and one rank, since
    not every loader reads peft's patterns. Else it has the inputs' own ranks and scale.

    Attributes:
        keys: those of the inputs that belong to adapters.
        tensors: their mean, once `merge` has made it.
        configs: the mean's settings, by prefix.
    """

    def __init__(self, sources: Sequence[Input], writes_config: bool) -> None:
        self._all = adapters = [_Adapter(source) for source in sources]
        self.keys = {key for adapter in adapters for key in adapter.keys}
        self.tensors: State = {}
        self.configs: Configs = {}
        self._rank = 0
        self._check_one_kind()
        known = [adapter.configs for adapter in adapters if adapter.configs is not None]
        self._scaled = bool(self.keys) and len(known) == len(adapters)
        self._scaled &= writes_config or all(adapter.is_self_contained for adapter in adapters)
        if len(known) == len(adapters):
            adapter_configs.check_alike(sources, known, self._scaled)
        elif self.keys:
            adapter_configs.check_other_scales(sources)

    def _check_one_kind(self) -> None:
        def kind(adapter: _Adapter) -> str:
            spellings = listed(sorted({pair.spelling for pair in adapter.pairs})) or "no factors"
            return spellings + (" with alphas" if adapter.has_alphas else "")

        first = self._all[0]
        for adapter in self._all:
            if kind(adapter) != kind(first):
                raise ValueError(
                    f"{adapter.source.path} has {kind(adapter)}, but {first.source.path} has "
                    f"{kind(first)}. Convert the adapters to one format."
                )

    def _kept_ranks(self, pairs: Mapping[Pair, Mapping[_Adapter, float]]) -> dict[Pair, int]:
        """An unknown scale carries over only while the ranks stay."""
        shared = [pair for pair, shares in pairs.items() if list(shares.values()) != [1.0]]
        shapes = [
            {p.down: a.state[p.down].shape for p in shared if p in a.pairs} for a in self._all
        ]
        for adapter, own in zip(self._all, shapes, strict=True):
            if difference := first_difference(shapes[0], own):
                raise ValueError(
                    f"{adapter.source.path} does not match the first: {difference}. "
                    f"{self._way_to_exact()}"
                )
        return {pair: next(iter(shares)).scales[pair].rank for pair, shares in pairs.items()}

    def _way_to_exact(self) -> str:
        if all(adapter.configs for adapter in self._all):
            return "For the exact mean, pass the adapters' folders and write a folder."
        return "For the exact mean, merge each into its model, and average those."

    def _shares_by_pair(
        self, shares: Sequence[float], newest: int, skip: Skip, report: Report
    ) -> dict[Pair, dict[_Adapter, float]]:
        """Who has each layer. An adapter without it adds nothing to it."""
        pairs: dict[Pair, dict[_Adapter, float]] = {}
        for adapter, share in zip(self._all, shares, strict=True):
            for pair in adapter.pairs:
                pairs.setdefault(pair, {})[adapter] = share
        skipped = [
            pair for pair in pairs if skip.matches(*filter(self.keys.__contains__, pair.keys))
        ]
        leave_out(report, (pair.layer for pair in skipped), "skipped")
        for pair in skipped:
            pairs[pair] = {self._all[newest]: 1.0}
            if pair not in self._all[newest].pairs:
                del pairs[pair]
        return pairs

    def _check_unknown(self, skip: Skip) -> None:
        """Beside a whole model's config, such matrices are the architecture's own weights."""
        first, *others = sources = [adapter.source for adapter in self._all]
        if all(map(vocabularies.config_of, sources)):
            return
        odd = [key for key in unknown_factors(first.like, self.keys) if not skip.matches(key)]
        own = first.read(odd) if odd else {}
        for other in others if odd else ():
            if any(not own[k].equal(v) for k, v in other.read(own.keys() & other.like).items()):
                raise ValueError(
                    f"{listed(odd, 3)} look like the factors of an adapter, in a spelling that is "
                    f"not known, and the mean of each is not the adapters' mean. {MERGE_FIRST}"
                )

    def merge(
        self, shares: Sequence[float], newest: int, rank: int | None, skip: Skip, report: Report
    ) -> None:
        """Make factors whose product is the mean of the inputs'. `rank` lets them fall short."""
        self._check_unknown(skip)
        if not (pairs := self._shares_by_pair(shares, newest, skip, report)):
            return
        for adapter in self._all:
            with about(adapter.source.path):
                adapter.read(self._scaled)
        if self._scaled:
            widest = max(_exact_rank(pair, own) for pair, own in pairs.items())
            ranks = dict.fromkeys(pairs, rank or widest)
        else:
            ranks = self._kept_ranks(pairs)
        self._rank = max(ranks.values())
        if rank not in (None, self._rank):
            raise ValueError(
                f"A lone file keeps its rank, {self._rank}, since its scale is in a config. "
                f"{self._way_to_exact()}"
            )
        losses = {pair.layer: self._merge_one(pair, pairs[pair], ranks[pair]) for pair in pairs}
        report.notes.append(self._describe_loss(losses, rank))
        if self._scaled:
            own, every = ({p.layer for p in each} for each in (self._all[-1].pairs, pairs))
            self.configs = adapter_configs.of_mean(
                self._all[-1].configs or {}, own, every, self._rank
            )
        for adapter in self._all:
            adapter.state = {}

    def _merge_one(
        self, pair: Pair, shares: Mapping[_Adapter, float], rank: int
    ) -> tuple[float, float]:
        """Add one layer's mean to `tensors`. Returns the squares that it loses, and all of them."""
        (up, down, bias), like = _joined(pair, shares), next(iter(shares)).source.like
        if up.shape[2] > rank:
            up, down, lost, total = _truncated(up, down, rank)
        else:
            lost, total = 0.0, float(((up.mT @ up) * (down @ down.mT)).sum())
        state = _stored(pair, like, up, down, rank)
        if bias is not None:
            state[pair.bias] = bias
        if self._all[0].has_alphas:
            state[pair.alpha] = up.new_tensor(rank)
        dtype = torch.promote_types(like[pair.down].dtype, torch.float32)
        self.tensors |= {key: value.to(dtype).contiguous() for key, value in state.items()}
        return lost, total

    def _describe_loss(self, losses: Mapping[str, tuple[float, float]], wanted: int | None) -> str:
        def share(lost: float, total: float) -> float:
            return math.sqrt(lost / total) if lost else 0.0

        worst = max(losses, key=lambda layer: share(*losses[layer]))
        overall = share(*(sum(column) for column in zip(*losses.values(), strict=True)))
        loss = (
            f"Rank {self._rank} loses {100 * overall:.3g}% of the mean update (Frobenius norm), "
            f"and at most {100 * share(*losses[worst]):.3g}%, in {worst}."
        )
        if wanted is not None:
            return loss
        if share(*losses[worst]) > 1e-6:
            raise ValueError(
                Message(
                    f"These are adapters, whose mean needs a higher rank than theirs. {loss} Pass ",
                    Argument("rank", self._rank),
                    f" to accept that. {self._way_to_exact()}",
                )
            )
        return f"The adapters' mean is exact, at rank {self._rank}."

    def in_header(self, header: dict[str, str]) -> dict[str, str]:
        """A safetensors header, with what it says of ranks and scales brought up to date."""
        if not (self._scaled and self.tensors):
            return header
        flat = {p + k: v for p, config in self.configs.items() for k, v in config.items()}
        new = dict.fromkeys(("ss_network_dim", "ss_network_alpha"), str(self._rank))
        new[adapter_configs.METADATA_KEY] = json.dumps(flat)
        old = {k: v for k, v in header.items() if flat or k != adapter_configs.METADATA_KEY}
        return {key: new.get(key, value) for key, value in old.items()}
