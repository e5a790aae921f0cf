"""The mixers. Importing one's file registers its `kind`."""

from jaxattn.layers import attention, gated_deltanet, linear, sparse  # noqa: F401
