"""Writing a mean: as plain weights, inside its newest input, or as the shards of a folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from normparam._messages import Argument, Message, listed
from normparam.checkpoints import adapter_configs, files
from normparam.checkpoints.blending import Blend
from normparam.checkpoints.finding import is_optimizer
from normparam.checkpoints.folders import Weights
from normparam.checkpoints.inputs import Input
from normparam.checkpoints.limits import Place, children
from normparam.checkpoints.report import Report, Watcher, leave_out

MAX_SHARD = 2 * 10**9
_BATCH = 2**27
_SPLITTABLE = ("model", "diffusion_pytorch_model")
_KEEP = Argument("keep_container", True)


def _split(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """The names in order, in groups of at most `limit` bytes. A larger tensor is on its own."""
    groups: list[list[str]] = []
    group, size = list[str](), 0
    for name, own in sizes.items():
        if own > limit:
            groups.append([name])
            continue
        if size + own > limit:
            groups.append(group)
            group, size = [], 0
        group.append(name)
        size += own
    return [*groups, group] if group or not groups else groups


def _tell_of_other_tensors(source: Input, report: Report) -> None:
    report.left_out |= dict.fromkeys(source.left_out, f"not the model's, in {source.path}")
    report.notes += source.note()


def write_weights(blend: Blend, report: Report) -> None:
    """Write the plain weights alone."""
    state, first = blend.folded(), blend.first
    files.save(state, report.output, blend.header() if blend.adapters.tensors else {})
    _tell_of_other_tensors(first, report)
    if first.is_nested:
        report.left_out |= dict.fromkeys(first.beside, f"not the model's, in {first.path}")
        dropped = f", without {listed(first.beside)}" if first.beside else ""
        cause = f"The output has the weights alone{dropped}. For the inputs' own loader, pass "
        report.notes.append(Message(cause, _KEEP, "."))
    if names := blend.normalized():
        cause = (
            f"Normalized weights were folded into plain ones: {listed(names, 3)}. A model that has "
            "those norms will not load them, and from_pretrained will not raise. For that, pass "
        )
        report.warnings.append(Message(cause, _KEEP, "."))
    report.notes.append(f"Wrote {len(state)} tensors to {report.output}")


def _drop_optimizers(value: Any, place: Place, seen: set[int]) -> list[str]:
    """Delete every optimizer's state, and every list of them, from the dicts in `value`."""
    if id(value) in seen:
        return []
    seen.add(id(value))
    dropped = []
    for key, item in children(value):
        members = item if isinstance(item, list | tuple) and item else [item]
        if isinstance(value, dict) and all(map(is_optimizer, members)):
            dropped.append("/".join((*place, str(key))))
            del value[key]
        else:
            dropped += _drop_optimizers(item, (*place, str(key)), seen)
    return dropped


def write_container(blend: Blend, report: Report) -> None:
    """Write the first source anew, with the mean in place of its weights."""
    first = blend.first
    contents = first.replaced(blend.in_layout(list(blend.sizes())) | blend.adapters.tensors)
    leave_out(report, _drop_optimizers(contents, (), set()), "optimizer state")
    files.save(contents, report.output, blend.header())
    if first.rivals:
        cause = (
            f"{report.output} also has {listed(first.rivals)}, unaveraged from {first.path}. "
            "If its loader prefers one of those, as timm's does, average that one with "
        )
        report.warnings.append(Message(cause, Argument("key"), "."))
    report.notes.append(f"Wrote {report.output}: {first.path} with the mean as its weights")


class Shards:
    """The files in which one model of a folder is written, with one of them in memory at a time."""

    def __init__(self, blend: Blend, place: Weights) -> None:
        self._blend, self._sizes, first = blend, blend.sizes(), blend.first
        # accelerate and peft read one file only. transformers and diffusers follow an index.
        splits = place.stem in _SPLITTABLE and (
            len(first.files) > 1 or (first.path.parent / "config.json").exists()
        )
        limit = min(first.size, MAX_SHARD) if splits else sum(self._sizes.values())
        groups = _split(self._sizes, limit)
        self._shards = {Path(f"{place}.safetensors"): groups[0]}
        self._index = self._config = None
        if len(groups) > 1:
            self._shards = {
                Path(f"{place}-{number:05}-of-{len(groups):05}.safetensors"): names
                for number, names in enumerate(groups, 1)
            }
            self._index = place.folder / f"{place.stem}.safetensors.index{place.variant}.json"
        if adapter_configs.PEFT in blend.adapters.configs:
            self._config = place.folder / adapter_configs.CONFIG
        self.files = [*self._shards, *filter(None, (self._index, self._config))]

    def write(self, root: Path, report: Report, watcher: Watcher) -> None:
        blend, weight_map, total = self._blend, dict[str, str](), 0
        waiting, header = blend.adapters.tensors, blend.header()
        for file, names in self._shards.items():
            state, waiting = dict(waiting), {}
            for batch in _split({name: self._sizes[name] for name in names}, _BATCH):
                state |= blend.in_layout(batch)
            files.save(state, root / file, header)
            weight_map |= dict.fromkeys(state, file.name)
            total += sum(value.nbytes for value in state.values())
            watcher.wrote(file)
        if self._index:
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            files.write_json(index, root / self._index)
        if self._config:
            files.write_json(blend.adapters.configs[adapter_configs.PEFT], root / self._config)
        _tell_of_other_tensors(blend.first, report)
