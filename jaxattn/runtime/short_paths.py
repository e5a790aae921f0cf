"""Takes a machine's folders out of what is made to be shared: pages, tables and figures."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

# A slash that starts a word. If the path has a space, what follows that is left, and reads as a relative path.
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"`=(\[,])/(?!/)[^\s'"`,;)]+""")


def without_absolute_paths(tree: Any) -> Any:
    """Returns a copy of some JSON data, in whose texts each absolute path is cut to an end that no other has.

    Example:
        >>> without_absolute_paths({"/home/me/a/run": "from /home/me/b/run, on /data/text.jsonl"})
        {'.../a/run': 'from .../b/run, on .../text.jsonl'}
    """
    paths: set[str] = set()
    _map_texts(lambda text: paths.update(_ABSOLUTE_PATH.findall(text)), tree)
    all_parts = {_parts(path) for path in paths}

    def shortened(match: re.Match[str]) -> str:
        parts = _parts(match[0])
        others = all_parts - {parts}
        length = 1
        while length < len(parts) and any(other[-length:] == parts[-length:] for other in others):
            length += 1
        punctuation = match[0][len(match[0].rstrip(".:")) :]
        return "/".join(["...", *parts[-length:]]) + punctuation

    return _map_texts(lambda text: _ABSOLUTE_PATH.sub(shortened, text), tree)


def _parts(path: str) -> tuple[str, ...]:
    """Returns the names in a path, without the root and any punctuation of the sentence around it."""
    return PurePosixPath(path.rstrip(".:")).parts[1:]


def _map_texts(change: Callable[[str], Any], tree: Any) -> Any:
    if isinstance(tree, str):
        return change(tree)
    if isinstance(tree, dict):
        return {_map_texts(change, key): _map_texts(change, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_map_texts(change, item) for item in tree]
    return tree
