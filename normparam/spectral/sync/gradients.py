"""Advancing at the end of a backward pass, for loops whose updates no optimizer makes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from normparam._torch.lists import originals_of
from normparam._torch.runtime import (
    after_backward,
    on_gradient,
    uncompiled,
    version_of,
    when_traced,
)
from normparam.spectral.norm import Norm
from normparam.spectral.sync import untrained
from normparam.spectral.sync.registry import Record, norms_of, registry

_TRUSTED_PASSES = 64


def watch(record: Record, originals: Sequence[Tensor]) -> None:
    """Hook these raw tensors, in place of any earlier ones, if the norm advances by itself."""
    record.unhook()
    record.hooks = [
        on_gradient(raw, functools.partial(_on_gradient, record, at))
        for at, raw in enumerate(originals)
        if record.follows and raw.is_leaf and not raw.is_inference()
    ]


def note_step(record: Record) -> None:
    """An optimizer has stepped the weight."""
    record.recent.append(min(record.passes, _TRUSTED_PASSES))
    record.passes = 0
    record.versions.clear()


def expect_moves(record: Record) -> None:
    """Have backward passes advance the norm until the next step: a loaded run may have none."""
    record.passes, record.is_listed, record.began_at = 0, False, registry.steps
    record.recent.extend([0] * 8)
    record.stepped.clear()


@when_traced
def _note_compiled_backward() -> None:
    registry.ticks += 1  # from now on, a weight that no optimizer steps is looked at in each call


def _on_gradient(record: Record, at: int, _: Tensor) -> None:
    return _note_compiled_backward() if torch.compiler.is_compiling() else _count_pass(record, at)


@uncompiled
def _count_pass(record: Record, at: int) -> None:
    """Count a pass, and advance if something other than an optimizer has probably moved the weight.

    A write through `.data` leaves no trace, but then the optimizer's step is overdue.
    """
    member = record.member()
    if member is None or (place := member.place()) is None:
        return
    raw = originals_of(place[0])[at]
    # A target network that is not detached gets gradients too, but nobody clears them.
    if raw.grad is None or record.is_listed or registry.steps == record.began_at:
        untrained.note_trained(record)
    record.passes += 1
    version = version_of(raw)
    written = record.versions.get(at, version) != version
    record.versions[at] = version
    if written or record.passes > max(record.recent):
        # Not now: a checkpointed segment may yet be recomputed, and must see the same state.
        with registry.lock:
            registry.suspects.append(record)
        after_backward(_advance_suspects)


@uncompiled
def _advance_suspects() -> None:
    with registry.lock:
        records, registry.suspects = list(dict.fromkeys(registry.suspects)), []
    if records:
        # Gradients also pass through weights that are frozen by being left out of the optimizer.
        passed = [r for r in records if not r.is_listed and registry.steps > r.began_at]
        Norm.advance_all(norms_of([r for r in records if r not in passed]), "gradient")
        Norm.advance_all(norms_of(passed), "other")
        untrained.tick()
