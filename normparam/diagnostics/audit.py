"""`audit`: what would go wrong with this model, and how its norms stand."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from normparam._torch.lists import lists_of
from normparam._torch.modules import in_mode
from normparam._torch.wrappers import is_sharded, unwrap
from normparam.diagnostics import plots
from normparam.diagnostics.certify import normalized_in
from normparam.diagnostics.lipschitz import empirical_bound, lipschitz_bound
from normparam.diagnostics.replica import Finding, run_replica, structural_findings
from normparam.linalg.tight import spectrum, true_norm
from normparam.spectral.norm import Norm
from normparam.weights.computed import computed_in, evaluate, up_to_date
from normparam.weights.naming import join

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STALE = 1.05
"""State is called stale when the layer's norm is this many times its target."""


@dataclass(frozen=True)
class NormedLayer:
    """One spectrally normalized tensor."""

    path: str
    norm: float
    """The true norm of what the normalization gives, in float64."""
    target: float
    stale: bool
    """The state no longer fits the weight: the norm is over 5% above the target."""
    weight: Tensor = field(repr=False, compare=False)
    dim: int = field(repr=False)


@dataclass(frozen=True)
class AuditReport:
    """What `audit` found. Print it."""

    findings: list[Finding]
    layers: list[NormedLayer]
    _model: nn.Module = field(repr=False, compare=False)
    _inputs: tuple[Any, ...] = field(repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        lines = [f"{len(self.findings)} finding(s):" if self.findings else "No findings."]
        lines += [f"  {path or 'The model'} {message}" for path, message in self.findings]
        if self.layers:
            width = max(len(layer.path) for layer in self.layers) + 2
            lines.append(f"{'Normalized':<{width + 2}}true norm  target")
            lines += [
                f"  {n.path:<{width}}{n.norm:<11.5g}{n.target:<8.5g}{'stale' * n.stale}".rstrip()
                for n in self.layers
            ]
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Each layer's spectrum, and the model's Lipschitz bound beside the steepest slope found.

        The figure is also saved, if `path` is given. Needs `normparam[plot]`.
        """
        bounds: tuple[float, float] | str = "A Lipschitz bound needs a model of one input."
        if len(self._inputs) == 1:
            try:
                upper = lipschitz_bound(self._model, self._inputs[0])
                bounds = (empirical_bound(self._model, self._inputs[0]), upper)
            except (ValueError, TypeError) as error:
                bounds = str(error)
        spectra = {layer.path: spectrum(layer.weight, layer.dim).tolist() for layer in self.layers}
        figure = plots.spectra_and_bounds(spectra, bounds)
        if path is not None:
            figure.savefig(path)
        return figure


def _norms(model: nn.Module) -> Iterator[tuple[NormedLayer, bool]]:
    """Each normalized tensor or chunk, and whether the norm is ours."""
    for path, layer, name, steps, at, spec, targets in normalized_in(model):
        plist, dim = lists_of(layer).get(name), spec.single().dim
        with up_to_date([plist] if plist else []):
            weight = computed_in(layer)[name].read() if plist is None else evaluate(plist, at + 1)
        for index, (block, target) in enumerate(zip(spec.blocks(weight), targets, strict=True)):
            label = join(path, name) + (f"[{index}]" if spec.chunks > 1 else "")
            norm = true_norm(block, dim, spec.conv)
            found = NormedLayer(label, norm, target, not norm <= STALE * target, block, dim)
            yield found, isinstance(steps[at], Norm)


def audit(model: nn.Module, /, *example_inputs: Any, **example_kwargs: Any) -> AuditReport:
    """Find what would break under DataParallel, and measure each normalized layer.

    A replica of the model is run on the example, in train and in eval mode, so only code that the
    example reaches is checked. No GPU is needed. The model and the random generators are left
    as they were.

    Returns:
        A printable report: `.ok`; `.findings`, each with `.path` and `.message`; `.layers`, each
        with `.path`, `.norm`, `.target` and `.stale`; and `.plot()`.

    >>> import torch
    >>> print(audit(nn.Linear(2, 2), torch.ones(1, 2)))
    No findings.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass an nn.Module.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if is_lazy(tensor) or tensor.is_meta or is_sharded(tensor):
            raise ValueError(
                f"{name} is lazy, on the meta device or sharded, so it cannot be replicated. "
                "Audit an initialised, unsharded model."
            )
    model = unwrap(model)
    findings = [
        *structural_findings(model),
        *run_replica(model, example_inputs, example_kwargs, must_run=True),
    ]
    # The example may not suit the other mode (batch norm refuses one sample), which is no fault.
    with in_mode(list(model.modules()), not model.training):
        findings += run_replica(model, example_inputs, example_kwargs, must_run=False)
    norms = list(_norms(model))
    findings += [
        Finding(
            layer.path,
            f"has norm {layer.norm:.4g} against a target of {layer.target:.4g}. If the weight is "
            "finite, call normparam.advance(model, converge=True).",
        )
        for layer, ours in norms
        if ours and layer.stale
    ]
    first: dict[str, Finding] = {}
    for finding in findings:
        first.setdefault(finding.path, finding)
    return AuditReport(list(first.values()), [layer for layer, _ in norms], model, example_inputs)
