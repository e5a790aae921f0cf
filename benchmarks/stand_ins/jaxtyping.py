"""Lets `on_this_chip.sh` import the ops on an image without jaxtyping, which they use only in annotations."""

from typing import Any

import jax


class _Annotation:
    def __class_getitem__(cls, item: object) -> Any:
        return cls


Array, ArrayLike = jax.Array, jax.typing.ArrayLike


def __getattr__(name: str) -> type[_Annotation]:
    """Gives every other name of jaxtyping's, such as `Float` or `PyTree`."""
    if name.startswith("_"):
        raise AttributeError(name)
    return _Annotation
