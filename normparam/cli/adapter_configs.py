"""peft's settings: which adapters can be averaged, and the settings of their mean."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from normparam.cli import files
from normparam.cli.adapters import Config, Configs, pairs_in
from normparam.cli.inputs import Input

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
_KEEPS_BASE = ("gaussian", "eva", "orthogonal")


def _check(config: Config, where: Path) -> None:
    fix = "Merge each into its model, and average those."
    kind, start = config.get("peft_type", "LORA"), config.get("init_lora_weights")
    if kind in _PLAIN_KINDS:
        return
    if variant := kind if kind != "LORA" else next(filter(config.get, _VARIANTS), None):
        raise ValueError(
            f"{where} has {variant}. DoRA and its like are not linear in the adapter, so adapters "
            f"have no exact mean. {fix}"
        )
    if isinstance(start, str) and start.lower() not in _KEEPS_BASE:
        raise ValueError(
            f"{where} has init_lora_weights={start}, which changes the base model by the rank. "
            "Save it as a plain LoRA, with peft's path_initial_model_for_weight_conversion."
        )
    patterns = [config.get(name) or {} for name in ("rank_pattern", "alpha_pattern")]
    if config.get("target_parameters") and any(patterns):
        raise ValueError(f"{where} has patterns for target_parameters, which its keys hide. {fix}")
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


def read(source: Input) -> Configs | None:
    """The settings that go with these weights; None if their scale is not known."""
    path = source.path
    if path.name.startswith("adapter_model") or path.is_dir():
        where = path.parent / CONFIG
        if not where.is_file():
            return None
        configs = {PEFT: files.read_json(where)}
    elif path.name.startswith("pytorch_lora_weights"):
        if any(key.endswith(".alpha") for key in source.like):
            return None
        where, configs = path, {}
        text = files.metadata_of(path).get(METADATA_KEY, "{}")
        for key, value in files.parse_json(text.encode(), path).items():
            component, _, name = key.partition(".")
            configs.setdefault(f"{component}.", {})[name] = value
    else:
        return None
    for config in configs.values():
        _check(config, where)
    return configs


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


def of_mean(sources: Sequence[Input], configs: Sequence[Configs], rank: int) -> Configs:
    """The settings for factors that all have this `rank`, and a scale of 1."""
    layers = [{pair.layer for pair in pairs_in(source)} for source in sources]
    every = sorted(set().union(*layers))
    result = {}
    for prefix, config in configs[-1].items():
        scaling = {"r": rank, "lora_alpha": rank, "rank_pattern": {}, "alpha_pattern": {}}
        result[prefix] = config = config | scaling | {"use_rslora": False}
        if isinstance(config.get("init_lora_weights"), str):  # some need data, or an even rank
            config |= {"init_lora_weights": True, "eva_config": None}
        if len(layers[-1]) < len(every):
            names = [re.escape(n.removeprefix(prefix)) for n in every if n.startswith(prefix)]
            config |= dict.fromkeys(_TARGETING) | {"target_modules": "|".join(names)}
    return result
