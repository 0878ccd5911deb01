"""peft's settings: each layer's rank and scale, which adapters have a mean, and its settings."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from normparam.checkpoints import files
from normparam.checkpoints.inputs import Input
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


class LoraScales:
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


Configs = dict[str, Config]
"""peft's settings, by the prefix of the keys that they are for."""

CONFIG = "adapter_config.json"
PEFT = "base_model.model."
METADATA_KEY = "lora_adapter_metadata"
"""Where diffusers keeps the same settings, in the header of its safetensors file."""
_PLAIN_KINDS = ("IA3", "LN_TUNING", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING")
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "arrow_config", "kasa_config")
_SCALING = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"}
_TARGETING = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_TRAINING = {"lora_dropout", "inference_mode", "peft_version", "auto_mapping", "runtime_config"}
_TRAINING |= {"init_lora_weights", "eva_config", "loftq_config", "velora_config"}
# peft writes these whether or not they are used, and its older versions lack them.
_TRAINING |= {"qalora_group_size", "megatron_core"}
_KEEPS_BASE = ("gaussian", "eva", "orthogonal")


def _check(config: Config, where: Path) -> None:
    kind, start = config.get("peft_type", "LORA"), config.get("init_lora_weights")
    if kind in _PLAIN_KINDS:
        return
    if variant := kind if kind != "LORA" else next(filter(config.get, _VARIANTS), None):
        raise ValueError(
            f"{where} has {variant}. DoRA and its like are not linear in the adapter, so adapters "
            f"have no exact mean. {MERGE_FIRST}"
        )
    if isinstance(start, str) and start.lower() not in _KEEPS_BASE:
        raise ValueError(
            f"{where} has init_lora_weights={start}, which changes the base model by the rank. "
            "Save it as a plain LoRA, with peft's path_initial_model_for_weight_conversion."
        )
    patterns = [config.get(name) or {} for name in ("rank_pattern", "alpha_pattern")]
    try:
        numbers = [config["r"], config["lora_alpha"], *(n for p in patterns for n in p.values())]
        valid = all(type(number) in (int, float) and abs(number) < 1e30 for number in numbers)
        valid &= all(re.compile(f"({key})") for each in patterns for key in each)
    except (KeyError, AttributeError, re.error):
        valid = False
    if not valid:
        raise ValueError(
            f"{where} lacks a usable r, lora_alpha, rank_pattern or alpha_pattern. Use the config "
            "that peft saved."
        )


def in_file(source: Input, pairs: Sequence[Pair]) -> Configs | None:
    """The settings in the header of one of diffusers' files. Without any, its scale is 1."""
    header = files.metadata_of(source.path)
    is_named = source.path.name.startswith("pytorch_lora_weights")
    if not (is_named or METADATA_KEY in header or any(p.spelling == "lora.down" for p in pairs)):
        return None
    configs: Configs = {}
    text = header.get(METADATA_KEY, "{}")
    for key, value in files.parse_json(text.encode(), source.path).items():
        component, dot, name = key.rpartition(".")
        configs.setdefault(component + dot, {})[name] = value
    for config in configs.values():
        _check(config, source.path)
    return configs


def beside(source: Input) -> Configs | None:
    """The settings in the config that peft saved next to these weights."""
    where = source.path.parent / CONFIG
    is_pefts = source.path.name.startswith("adapter_model") or source.path.is_dir()
    if not (is_pefts and where.is_file()):
        return None
    _check(config := files.read_json(where), where)
    return {PEFT: config}


def check_other_scales(sources: Sequence[Input]) -> None:
    """Raise if mlx-lm's or torchtune's configs give the adapters different scales."""
    paths = [path for source in sources if (path := source.path.parent / CONFIG).is_file()]
    scales = []
    for config in map(files.read_json, paths):
        mlx = config.get("lora_parameters")
        scales.append(mlx.get("scale") if isinstance(mlx, dict) else config.get("lora_alpha"))
        if scales[-1] != scales[0]:
            raise ValueError(
                f"{paths[len(scales) - 1]} gives a scale or alpha of {scales[-1]}, but {paths[0]} "
                f"gives {scales[0]}. {MERGE_FIRST}"
            )


def _comparable(value: object) -> object:
    """peft writes sets as lists in any order, and gains settings that are off by default."""
    is_names = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return set(value) if value and is_names else value or None  # type: ignore[call-overload]


def check_alike(sources: Sequence[Input], configs: Sequence[Configs], rescaled: bool) -> None:
    """Raise unless the settings agree. If the mean is `rescaled`, its ranks and layers are free."""
    for source, own in zip(sources, configs, strict=True):
        for prefix in own.keys() | configs[0].keys():
            first, other = configs[0].get(prefix, {}), own.get(prefix, {})
            free = _TRAINING | (_SCALING | _TARGETING if rescaled else set())
            for name in sorted((first.keys() | other.keys()) - free):
                if _comparable(first.get(name)) != _comparable(other.get(name)):
                    fix = "Average adapters that agree in it, or correct the config."
                    if name in _SCALING | _TARGETING:
                        fix = "Pass the adapters' folders, and write a folder."
                    raise ValueError(
                        f"{source.path} has {name}={other.get(name)}, but {sources[0].path} has "
                        f"{first.get(name)}. {fix}"
                    )


def of_mean(configs: Configs, own: Collection[str], every: Collection[str], rank: int) -> Configs:
    """`configs`, which covers the layers `own`, for `every` layer at this `rank` and scale 1."""
    result = {}
    for prefix, config in configs.items():
        scaling = {"r": rank, "lora_alpha": rank, "rank_pattern": {}, "alpha_pattern": {}}
        result[prefix] = config = config | scaling | {"use_rslora": False}
        if isinstance(config.get("init_lora_weights"), str):  # some need data, or an even rank
            config |= {"init_lora_weights": True, "eva_config": None}
        if set(own) != set(every):
            names = [
                re.escape(n.removeprefix(prefix)) for n in sorted(every) if n.startswith(prefix)
            ]
            config |= dict.fromkeys(_TARGETING) | {"target_modules": "|".join(names)}
    return result
