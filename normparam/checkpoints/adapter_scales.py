"""The rank and the scale that peft's settings give each layer of an adapter."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from normparam.weights.lora import MERGE_FIRST, Pair

Config = dict[str, Any]
_PLAIN = re.compile(r"\^?((?:\w|-|\\?\.)+)\$?")


class Scale(NamedTuple):
    rank: int
    """A stack of experts has so many rows for each."""
    factor: float


class _Patterns:
    """peft takes the first pattern that matches the end of a layer's name.

    There may be one for each layer, so those that spell a name out are found through a table.
    """

    def __init__(self, values: Mapping[str, float] | None, default: float) -> None:
        self.default = default
        self.rules = [
            (re.compile(rf"(.*\.)?({key})"), key, value) for key, value in (values or {}).items()
        ]
        self.general: list[int] = []
        self.by_dots: dict[tuple[int, ...], dict[str, list[int]]] = {}
        for at, (_, key, _) in enumerate(self.rules):
            if plain := _PLAIN.fullmatch(key):
                parts = plain[1].replace("\\", "").split(".")
                table = self.by_dots.setdefault(tuple(map(len, parts)), {})
                table.setdefault("".join(parts), []).append(at)
            else:
                self.general.append(at)

    def _candidates(self, layer: str) -> Iterator[int]:
        yield from self.general
        for lengths, table in self.by_dots.items():
            # A pattern's dot matches any character, so those of the name are not compared.
            text, start = "", len(layer) - sum(lengths) - len(lengths) + 1
            for length in lengths:
                text, start = text + layer[start : start + length], start + length + 1
            yield from table.get(text, ())

    def value(self, layer: str) -> float:
        for at in sorted(self._candidates(layer)):
            pattern, key, value = self.rules[at]
            if key == layer or pattern.fullmatch(layer):
                return value
        return self.default


class Settings:
    """One of peft's configs, ready for looking up layers."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._ranks = _Patterns(config.get("rank_pattern"), config["r"])
        self._alphas = _Patterns(config.get("alpha_pattern"), config["lora_alpha"])

    def _scale(self, name: str) -> Scale:
        rank = int(self._ranks.value(name))
        divisor = max(rank, 1) ** (0.5 if self.config.get("use_rslora") else 1)
        return Scale(rank, self._alphas.value(name) / divisor)

    def _targets_in(self, module: str) -> set[str]:
        """The targeted parameters that `module` could have. None if it is itself a target."""
        modules = self.config.get("target_modules") or []
        if (
            re.fullmatch(modules, module)
            if isinstance(modules, str)
            else any(f".{module}".endswith(f".{name}") for name in modules)
        ):
            return set()
        targets = self.config["target_parameters"]
        names = ((target, f"{module}.{target.rpartition('.')[2]}") for target in targets)
        return {name for target, name in names if f".{name}".endswith(f".{target}")}

    def _of_parameters(self, module: str, rows: Mapping[Pair, int]) -> dict[Pair, Scale]:
        """The keys do not say which parameter a pair is for, but all have as many experts."""
        options = [self._scale(name) for name in self._targets_in(module) or [module]]
        if len(set(options)) == 1:
            return dict.fromkeys(rows, options[0])
        offered, readings = collections.Counter(option.rank for option in options), []
        for experts in {min(rows.values()) / rank for rank in offered if rank > 0}:
            ranks = {pair: count / experts for pair, count in rows.items()}
            if experts.is_integer() and collections.Counter(ranks.values()) <= offered:
                readings.append({p: {o for o in options if o.rank == r} for p, r in ranks.items()})
        if len(readings) != 1 or math.prod(map(len, readings[0].values())) != 1:
            raise ValueError(
                f"Its keys do not show which of its rank and alpha patterns {module} uses. "
                f"{MERGE_FIRST}"
            )
        return {pair: scale for pair, (scale,) in readings[0].items()}

    def scales(self, prefix: str, rows: Mapping[Pair, int]) -> dict[Pair, Scale]:
        """For pairs whose layers start with `prefix`, given the rows of their first factors."""
        stacks, found = bool(self.config.get("target_parameters")), dict[Pair, Scale]()
        modules: dict[str, dict[Pair, int]] = {}
        for pair, count in rows.items():
            # An attention layer's output projection has the settings of that layer.
            module = re.sub(r"(\.base_layer)+(\.out_proj)?$", "", pair.layer.removeprefix(prefix))
            modules.setdefault(module, {})[pair] = count
        for module, own in modules.items():
            found |= (
                self._of_parameters(module, own)
                if stacks
                else dict.fromkeys(own, self._scale(module))
            )
        for pair, (rank, _) in found.items():
            if rank < 1 or (rows[pair] % rank if stacks else rows[pair] != rank):
                raise ValueError(
                    f"{pair.down} has rank {rows[pair]}, but its config says {rank}. Use the "
                    "config that was saved with it."
                )
        return found
