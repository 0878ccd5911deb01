"""Imitations of what a GPU does differently. They show faults, and prove nothing about CUDA."""

import functools
from pathlib import Path
from unittest import mock

import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_FACTORS = {
    **dict.fromkeys([aten.mm.default, aten.bmm.default, aten.convolution.default], (0, 1)),
    **dict.fromkeys([aten.addmm.default, aten.baddbmm.default], (1, 2)),
}


class Reduced(TorchDispatchMode):
    """Round the inputs of float32 products to `bits` of mantissa: TF32 has 10, bfloat16 has 7."""

    def __init__(self, bits=10, matmul=True):
        super().__init__()
        self.drop, self.matmul = 23 - bits, matmul

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        args = list(args)
        for at in _FACTORS.get(func, ()) if self.matmul or func is aten.convolution.default else ():
            if args[at].dtype == torch.float32:
                bits = args[at].contiguous().view(torch.int32) + (1 << self.drop - 1)
                args[at] = (bits & -(1 << self.drop)).view(torch.float32)
        return func(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    """A CUDA graph: `replay` reruns the operations on the same tensors, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.tape = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.tape.append((func, args, kwargs or {}, out))
        return out

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, out in self.tape:
            if not (func.is_view or func.namespace == "profiler"):
                for old, new in zip(
                    tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True
                ):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@functools.cache
def _missing_on_mps():
    """The operations that the installed torch implements for a CPU and not for MPS."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), yaml.CSafeLoader)
    return {
        entry["func"].partition("(")[0]
        for entry in entries
        if "CPU" in (keys := " ".join(entry.get("dispatch", ())))
        and "structured_delegate" not in entry
        and not ("MPS" in keys or "Composite" in keys)
    }


class LikeMps(TorchDispatchMode):
    """MPS, for all that comes from the `resident` tensors until it goes by `cpu`.

    It has no float64, no QR and no flag on fused SGD (before torch 2.13), and only torch's kernels.
    """

    def __init__(self, resident):
        super().__init__()
        self.resident = {tensor.untyped_storage()._cdata: tensor for tensor in resident}

    def __enter__(self):
        def cpu(tensor):
            copy = tensor.clone()
            del self.resident[copy.untyped_storage()._cdata]
            return copy

        self.patch = mock.patch.object(
            torch.Tensor, "cpu", lambda t: cpu(t) if self.holds(t) else t
        )
        self.patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.patch.stop()
        return super().__exit__(*error)

    def holds(self, tensor):
        return isinstance(tensor, torch.Tensor) and tensor.untyped_storage()._cdata in self.resident

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if any(map(self.holds, tree_leaves(args))):
            name = func.name().removeprefix("aten::")
            flagged = "fused_sgd" in name and (kwargs or {}).get("found_inf") is not None
            if flagged or name == "linalg_qr" or name in _missing_on_mps():
                raise NotImplementedError(f"{func} is not implemented for MPS")
            for tensor in filter(torch.is_tensor, tree_leaves(out)):
                if tensor.dtype == torch.float64:
                    raise TypeError(f"{func} made float64 on a device that has none")
                self.resident[tensor.untyped_storage()._cdata] = tensor
        return out
