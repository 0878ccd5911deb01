"""Three layers whose widely copied originals break under DataParallel."""

from normparam.layers.discriminator import MultiScaleDiscriminator
from normparam.layers.sketch import CompactBilinearPooling, CountSketch

__all__ = ["CompactBilinearPooling", "CountSketch", "MultiScaleDiscriminator"]
