"""Writing a mean: as plain weights, inside its newest input, or as the shards of a folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normparam._checks import listed
from normparam.checkpoints import adapter_configs, files, vocabularies
from normparam.checkpoints.blending import Blend
from normparam.checkpoints.finding import State, is_optimizer
from normparam.checkpoints.folders import Weights
from normparam.checkpoints.inputs import Input
from normparam.checkpoints.report import Report, Watcher, leave_out
from normparam.checkpoints.unpickling import Place, children

MAX_SHARD = 2 * 10**9
_BATCH = 2**27
_SPLITTABLE = ("model", "diffusion_pytorch_model")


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


def _report_other_tensors(source: Input, report: Report) -> None:
    report.left_out |= dict.fromkeys(source.left_out, f"not the model's, in {source.path}")
    report.notes += source.note()


def write_weights(blend: Blend, report: Report, folds: bool) -> None:
    """Write one model's weights alone."""
    first = blend.first
    state = blend.folded() if folds or first.is_row else blend.whole()
    files.save(state, report.output, blend.header() if blend.adapters.tensors else {})
    _report_other_tensors(first, report)
    if first.beside:
        report.left_out |= dict.fromkeys(first.beside, f"not the model's, in {first.path}")
        report.notes.append(f"The output has the weights alone, without {listed(first.beside)}.")
    if folds and (names := blend.normalized()):
        report.notes.append(f"Folded normalized weights into plain ones: {listed(names, 3)}")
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


def _tied_again(mean: State, old: State) -> State:
    """Its tensors. Those that shared their memory in `old` do again, if their means are equal."""
    firsts: dict[object, Tensor] = {}
    mean = {name: value for name, value in mean.items() if isinstance(value, Tensor)}
    for name, value in mean.items():
        if name in old and value.layout is torch.strided and not value.is_quantized:
            first = firsts.setdefault((old[name].data_ptr(), value.shape, value.dtype), value)
            mean[name] = first if first is value or first.equal(value) else value
    return mean


def write_container(blends: Sequence[Blend], report: Report) -> None:
    """Write the first source anew, with each model's mean in its place."""
    first = blends[0].first
    contents = first.source.contents()
    for blend in blends:
        model, keys = contents.models[blend.first.name], blend.first.keys
        for name, value in _tied_again(blend.whole(), blend.first.read()).items():
            model.put(keys.get(name, name), value)
    leave_out(report, _drop_optimizers(contents.root, (), set()), "optimizer state")
    files.save(contents.root, report.output, blends[0].header())
    names = listed(blend.first.name for blend in blends) if blends[1:] else "its weights"
    report.notes.append(f"Wrote {report.output}: {first.path} with the mean in place of {names}")


class Shards:
    """The files in which one model of a folder is written, with one of them in memory at a time."""

    def __init__(self, blend: Blend, place: Weights, keeps_keys: bool) -> None:
        self._keys, self._folds = blend.first.keys if keeps_keys else {}, not keeps_keys
        self._blend, self._sizes, first = blend, blend.sizes(), blend.first
        # accelerate and peft read one file only. transformers and diffusers follow an index.
        splits = place.stem in _SPLITTABLE and (
            len(first.files) > 1 or (first.path.parent / "config.json").exists()
        )
        limit = min(first.source.size, MAX_SHARD) if splits else sum(self._sizes.values())
        groups = _split(self._sizes, limit)
        self._shards = {Path(f"{place}.safetensors"): groups[0]}
        self._index = self._config = None
        self._folder = place.folder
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
                state |= blend.in_layout(batch, self._folds)
            state = {self._keys.get(name, name): value for name, value in state.items()}
            files.save(state, root / file, header)
            weight_map |= dict.fromkeys(state, file.name)
            total += sum(value.nbytes for value in state.values())
            watcher.wrote(file)
        if self._index:
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            files.write_json(index, root / self._index)
        if self._config:
            files.write_json(blend.adapters.configs[adapter_configs.PEFT], root / self._config)
        if blend.is_untied and (path := root / self._folder / vocabularies.CONFIG).is_file():
            config = files.read_json(path)
            for each in (config, config.get("text_config") or {}):
                each[vocabularies.TIE] = False
            files.write_json(config, path)
        _report_other_tensors(blend.first, report)
