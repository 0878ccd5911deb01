"""What some of the versions that we admit cannot do."""

import io
import pickle
from importlib import metadata

import pytest
import torch
from packaging.version import Version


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


def needs(package, least, otherwise):
    found = metadata.version(package)
    reason = f"{package} is {found}, and {otherwise}"
    return pytest.mark.skipif(Version(found) < Version(least), reason=reason)
