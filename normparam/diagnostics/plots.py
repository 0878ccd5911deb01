"""The two figures. matplotlib is imported only when one is drawn."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _figure(width: float, height: float) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install normparam[plot].") from error
    return Figure((width, height), dpi=120, layout="constrained")


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def spectra_and_bounds(
    spectra: Mapping[str, Sequence[float]], bounds: tuple[float, float] | str
) -> Figure:
    """Singular values by layer; and (lower, upper) Lipschitz bounds, or why there are none."""
    figure = _figure(10, 4)
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    lines = [left.plot(range(1, len(v) + 1), v, ".-", markersize=3)[0] for v in spectra.values()]
    left.set(title="Spectra of the flattened weights", xlabel="rank", ylabel="singular value")
    left.set_ylim(bottom=0)
    if 0 < len(lines) <= 12:
        left.legend(lines, map(_literal, spectra), fontsize=8)
    right.set_title("Lipschitz constant")
    if isinstance(bounds, str):
        right.text(0.5, 0.5, _literal(textwrap.fill(bounds, 36)), ha="center", va="center")
        right.set_axis_off()
    else:
        bars = right.bar(["steepest found", "upper bound"], bounds, color=["C0", "C1"])
        right.bar_label(bars, fmt="%.4g")
    return figure


def estimates_against_norms(ratios: Mapping[str, float]) -> Figure:
    """A bar per layer: its true norm over its stored estimate."""
    figure = _figure(9, min(1.5 + 0.25 * len(ratios), 100))
    axes = figure.subplots()
    axes.barh(range(len(ratios)), list(ratios.values()))
    axes.set_yticks(range(len(ratios)), [_literal(name[-60:]) for name in ratios], fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("true norm / stored estimate (1 is exact)")
    return figure
