"""Recognising the two factors of a low-rank adapter by their keys, in each library's spelling."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

_DOWN = re.compile(
    r"(?P<layer>.*?)[._]?(?P<mark>lora_(embedding_)?[Aa]|lora(_linear_layer)?[._]down)"
    r"(?P<rest>(\.[^.]+){0,2})",
    re.S,
)
_UP = {"A": "B", "a": "b", "down": "up"}
_NOT_LINEAR = re.compile(
    r"lora_magnitude_vector|dora_scale|lora_E\b|lora_mid|hada_[wt]|lokr_[wt]|oft_(R|blocks)"
)
_MENTION = re.compile(r"(?<![a-z])lora[^.]*(\.(?!diff$)[^.]+){0,2}$", re.I)
MERGE_FIRST = "Merge each into its model, and average those."


class Pair(NamedTuple):
    """The keys of one layer's factors. It adds `scale * up @ down`."""

    layer: str
    down: str
    up: str
    spelling: str
    transposed: bool
    """Whether they are stored as in x rank and rank x out."""

    @property
    def bias(self) -> str:
        return self.up.removesuffix("weight") + "bias"

    @property
    def alpha(self) -> str:
        return f"{self.layer}.alpha"

    @property
    def keys(self) -> tuple[str, str, str, str]:
        """All that may belong to it."""
        return self.down, self.up, self.bias, self.alpha

    def factors(self, state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Up and down, as out x rank and rank x in."""
        up, down = state[self.up], state[self.down]
        return (up.mT, down.mT) if self.transposed else (up, down)


def _is_transposed(match: re.Match[str], up: Tensor, down: Tensor) -> bool:
    """A factor that is no layer's weight may be stored either way. The rank is the short side."""
    if match["rest"] or match["mark"] not in ("lora_A", "lora_a") or not up.ndim == down.ndim == 2:
        return False
    if len(down) != up.shape[1] or down.shape[1] != len(up):
        return len(down) != up.shape[1]
    return down.shape[1] < len(down) if len(up) != len(down) else match["mark"] == "lora_a"


def pairs_in(state: Mapping[str, Any]) -> list[Pair]:
    """Every adapter in `state`. Raises for those that are not a plain product."""
    found = []
    for key in state:
        variant = key if _NOT_LINEAR.search(key) else None
        if "lora" in key and (match := _DOWN.fullmatch(key)):
            mark = re.sub("(A|a|down)$", lambda end: _UP[end[0]], match["mark"])
            up, layer = key[: match.start("mark")] + mark + match["rest"], match["layer"]
            if up not in state:
                raise ValueError(f"It has {key} but not {up}. Save the whole adapter.")
            spelling = match["mark"].replace("embedding_", "").replace("_linear_layer", "")
            transposed = _is_transposed(match, state[up], state[key])
            found.append(Pair(layer, key, up, spelling, transposed))
            magnitudes = (f"{layer}.magnitude", f"{layer}.m")  # torchtune's and mlx's
            variant = variant or next((name for name in magnitudes if name in state), None)
        if variant:
            raise ValueError(
                f"It has {variant}. DoRA and its like are not linear in the adapter, so adapters "
                f"have no exact mean. {MERGE_FIRST}"
            )
    return found


def unknown_factors(state: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """Matrices that are named for LoRA, and not `known` as factors."""
    return [
        key
        for key, value in state.items()
        if key not in known and getattr(value, "ndim", 0) > 1 and _MENTION.search(key)
    ]
