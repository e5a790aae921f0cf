"""Data parallelism: every local device holds the whole model and its share of a batch's rows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxattn.data.batches import Batch

AXIS = "rows"


class Devices:
    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        self.mesh = Mesh(np.array(devices or jax.local_devices()), (AXIS,))
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.by_row = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def __str__(self) -> str:
        return f"{self.mesh.size} x {self.mesh.devices[0].device_kind}"

    def rows_to_hold(self, rows: int, micro_batches: int = 1) -> int:
        """Rounded up to equal shares. The rest is padding, so a batch means the same on any number of devices."""
        return rows + -rows % (self.mesh.size * micro_batches)

    def shard(self, batch: Batch, rows: int) -> Batch:
        return jax.device_put(batch.with_rows(rows), self.by_row)

    def on_shares(self, function: Callable[[PyTree, Batch], Any], *, summed: bool) -> Callable[[PyTree, Batch], Any]:
        """Runs `function(weights, rows)` on each device. Its results are added up, or else joined row by row."""

        def run(weights: PyTree, batch: Batch) -> Any:
            result = function(weights, batch)
            return jax.lax.psum(result, AXIS) if summed else result

        result = (self.everywhere if summed else self.by_row).spec
        specs = self.everywhere.spec, self.by_row.spec
        return jax.shard_map(run, mesh=self.mesh, in_specs=specs, out_specs=result, check_vma=False)
