"""Synthetic tasks. An example fills one sequence, and is a pure function of the task, its split and its number."""

from jaxattn.tasks.recall import MQAR, Passkey, SelectiveCopy
from jaxattn.tasks.state_tracking import Parity, Permutation
from jaxattn.tasks.task import TASKS, Draws, Task

__all__ = ["MQAR", "TASKS", "Draws", "Parity", "Passkey", "Permutation", "SelectiveCopy", "Task"]
