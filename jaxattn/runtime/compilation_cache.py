"""Keeps compiled programs between commands, in JAX's own persistent cache."""

import contextlib
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxattn.runtime.user_cache import user_cache

_MOST_BYTES = 1 << 30  # beyond which the least recently used go


@contextlib.contextmanager
def kept_on_disk() -> Iterator[None]:
    """Caches compiled programs in the user's cache folder, for the length of the block.

    A folder that the user has given JAX stays, and so does `JAX_ENABLE_COMPILATION_CACHE=false`.
    """
    with contextlib.ExitStack() as stack:
        if jax.config.jax_compilation_cache_dir is None:
            compilation_cache.reset_cache()  # JAX looks for a folder only once
            stack.callback(compilation_cache.reset_cache)
            with contextlib.suppress(OSError):  # without a cache it only takes longer
                folder = user_cache() / "compiled"
                folder.mkdir(0o700, parents=True, exist_ok=True)
                stack.enter_context(_jax_setting("jax_compilation_cache_dir", str(folder)))
                stack.enter_context(_jax_setting("jax_compilation_cache_max_size", _MOST_BYTES))
        yield


@contextlib.contextmanager
def _jax_setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, previous)
