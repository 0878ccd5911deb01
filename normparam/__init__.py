"""Stateless spectral normalization, certified bounds and model averaging for PyTorch."""

from normparam import checkpoints, functional, layers, posthoc, schedules
from normparam._checks import NormparamWarning
from normparam.averaging.average import ModelAverage
from normparam.averaging.soup import soup
from normparam.diagnostics.audit import audit
from normparam.diagnostics.certify import certify
from normparam.diagnostics.lipschitz import lipschitz_bound
from normparam.migrate import restore_names as _restore_names
from normparam.spectral.api import advance, apply_spectral_norm, remove_spectral_norm, spectral_norm
from normparam.spectral.base import ScaledLR
from normparam.spectral.conv_norm import ConvSpectralNorm
from normparam.spectral.layer import raw_weights
from normparam.spectral.matrix_norm import SN, SpectralNorm
from normparam.spectral.monitor import NormMonitor, norms
from normparam.spectral.sync.follower import connect as _connect
from normparam.weights.copying import fold

_connect()
_restore_names()

__version__ = "0.4.0"

__all__ = [
    "SN",
    "ConvSpectralNorm",
    "ModelAverage",
    "NormMonitor",
    "NormparamWarning",
    "ScaledLR",
    "SpectralNorm",
    "advance",
    "apply_spectral_norm",
    "audit",
    "certify",
    "checkpoints",
    "fold",
    "functional",
    "layers",
    "lipschitz_bound",
    "norms",
    "posthoc",
    "raw_weights",
    "remove_spectral_norm",
    "schedules",
    "soup",
    "spectral_norm",
]
