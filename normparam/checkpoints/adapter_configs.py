"""peft's settings: which adapters can be averaged, and the settings of their mean."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from normparam.checkpoints import files
from normparam.checkpoints.adapter_scales import Config
from normparam.checkpoints.inputs import Input
from normparam.weights.lora import MERGE_FIRST, Pair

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
