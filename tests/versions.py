"""What some of the torch versions that we admit cannot do, found by trying it."""

import io
import pickle

import pytest
import torch


def _reads_old_format():
    file = io.BytesIO()
    torch.save({}, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    try:
        return torch.load(file, weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


READS_OLD_FORMAT = _reads_old_format()
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
