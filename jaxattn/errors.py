"""Errors whose message is all that a user needs, so the command line shows them without a traceback."""

import difflib
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

_MOST_SIBLINGS = 5000
_SHORTEST_ABBREVIATION = 4
# What nanoGPT, transformers and the papers call our keys.
_OTHER_NAMES = {
    "learning_rate": "lr max_lr peak_lr",
    "length": "seq_len seqlen seq_length sequence_length max_seq_len max_length block_size context_length n_ctx",
    "batch": "batch_size bs global_batch_size",
    "steps": "max_steps num_steps n_steps max_iters iterations",
    "micro_batches": "grad_accum gradient_accumulation_steps",
    "warmup_fraction": "warmup warmup_steps warmup_ratio warmup_iters",
    "clip_norm": "grad_clip max_grad_norm",
    "weight_decay": "wd",
    "remat": "gradient_checkpointing",
    "shard_weights": "fsdp",
    "depth": "layers n_layer n_layers num_layers num_hidden_layers",
    "width": "dim d_model n_embd hidden_size hidden_dim",
    "mlp_width": "d_ff ffn_dim mlp_dim intermediate_size",
    "heads": "n_head n_heads num_heads num_attention_heads",
    "kv_heads": "n_kv_heads num_kv_heads num_key_value_heads",
    "window": "window_size sliding_window",
    "rope_base": "rope_theta",
    "source": "dataset path file",
}

# XLA and NVIDIA's libraries raise one type for every failure, so these few can be told apart only by their text.
_EXHAUSTED = "RESOURCE_EXHAUSTED"
_NO_DEVICE_MEMORY = re.compile(r"out.of.memory|alloc\w*_failed|library initialization failed", re.IGNORECASE)
_FAST_MEMORY = re.compile(r"vmem|smem|shared memory", re.IGNORECASE)
_NO_DISK = re.compile(r"No space left|quota exceeded")


class InputError(ValueError):
    """A config, path or file is wrong."""


class InvalidKey(InputError):
    """A config's key or its value is wrong. The message names the key in full, with its section."""


class Absent(InputError):
    """There is nothing under that name."""


class RunError(RuntimeError):
    """A run can't go on."""


def is_out_of_memory(error: Exception) -> bool:
    """Says whether the host or a device ran out of memory."""
    return isinstance(error, MemoryError) or _EXHAUSTED in str(error)


def found_no_room_on_device(error: Exception) -> bool:
    """Says whether XLA or a library of kernels lacked the device's main memory, rather than a kernel's fast memory."""
    if _FAST_MEMORY.search(str(error)):
        return False
    return is_out_of_memory(error) or _NO_DEVICE_MEMORY.search(str(error)) is not None


def is_out_of_disk(error: Exception) -> bool:
    """Says whether XLA or a compiler that it calls failed to write to a full disk."""
    return _NO_DISK.search(str(error)) is not None


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that was likely meant, if there is exactly one.

    A dotted key is compared by its last part, so that it is found in any section.
    """
    last_parts = {choice: _last_part(choice) for choice in choices}
    similar = _similar_names(_last_part(word), set(last_parts.values()))
    if len(similar) != 1:
        return None
    candidates = [choice for choice, last_part in last_parts.items() if last_part == similar[0]]
    return difflib.get_close_matches(word, candidates, n=1, cutoff=0)[0]


def _last_part(key: str) -> str:
    return key.lower().rpartition(".")[2]


def _similar_names(word: str, names: set[str]) -> list[str]:
    """Returns the names that `word` is a synonym of, or else a misspelling, an anagram or the beginning of."""
    synonyms = [ours for ours, others in _OTHER_NAMES.items() if word in others.split() and ours in names]
    if synonyms:
        return synonyms
    spelt_alike = difflib.get_close_matches(word, names, n=1, cutoff=0.8)
    if spelt_alike:
        return spelt_alike
    anagrams = [name for name in names if sorted(name) == sorted(word)]
    if anagrams:
        return anagrams
    if len(word) < _SHORTEST_ABBREVIATION:
        return []
    return [name for name in names if name.startswith(word)]


def unknown(what: str, word: str, choices: Iterable[str]) -> InputError:
    """Returns the error for a word that is none of the choices. It names the likely one, or else lists them."""
    choices = list(choices)
    if not choices:
        return InputError(f"unknown {what} {word!r}; there are none")
    if word in choices and "." in word:
        *sections, nested = word.split(".")
        nested += ": ..."
        for section in reversed(sections):
            nested = f"{section}: {{{nested}}}"
        return InputError(f"in a file, {what} {word!r} must be nested, as in {nested}")
    meant = nearest(word, choices)
    if meant:
        return InputError(f"unknown {what} {word!r}; did you mean {meant!r}?")
    section = word.rpartition(".")[0]
    in_same_section = [choice for choice in choices if choice.rpartition(".")[0] == section]
    return InputError(f"unknown {what} {word!r}; the choices: {', '.join(in_same_section or choices)}")


def missing_path(what: str, path: Path) -> Absent:
    """Returns the error for a path that doesn't exist. It names one that does, if that is much like it."""
    first_absent = path
    while not first_absent.parent.exists():
        first_absent = first_absent.parent
    folder = first_absent.parent
    siblings = [entry.name for entry in itertools.islice(folder.glob("[!.]*"), _MOST_SIBLINGS)]
    # In a short name, one wrong letter is a large share.
    cutoff = 0.8 if len(first_absent.name) > 4 else 0.65
    similar = difflib.get_close_matches(first_absent.name, siblings, n=1, cutoff=cutoff)
    message = f"{what} {str(path)!r} does not exist"
    if similar:
        message += f"; the nearest is {str(folder / similar[0])!r}"
    return Absent(message)
