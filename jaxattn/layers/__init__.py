"""The mixers, and what a new one is made from. Importing a mixer's file registers its `kind`."""

from jaxattn.layers import attention, delta, latent, linear, mamba, sparse, window  # noqa: F401
from jaxattn.layers.mixer import Context, Mixer, MixerConfig
from jaxattn.layers.size import Size

__all__ = ["Context", "Mixer", "MixerConfig", "Size"]
