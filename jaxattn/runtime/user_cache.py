"""The folder in which jaxattn keeps what it can make again: tokens, tuning records and compiled programs."""

import contextlib
import os
from pathlib import Path


def user_cache() -> Path:
    all_caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(all_caches, "jaxattn").expanduser().absolute()


def make_private() -> None:
    """Lets only this user open the cache, since its tokens give away text that may be private."""
    with contextlib.suppress(OSError):  # then nothing can be written there either
        user_cache().mkdir(0o700, parents=True, exist_ok=True)
        user_cache().chmod(0o700)
