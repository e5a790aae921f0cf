"""Data parallelism: each device, on any host, takes an equal share of a batch's rows."""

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
        # In the order of their hosts, so that a host's rows lie together.
        ordered = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        self.mesh = Mesh(np.array(ordered), (AXIS,))
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.by_row = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def __str__(self) -> str:
        return f"{self.mesh.size} x {self.mesh.devices[0].device_kind}"

    def rows_to_hold(self, rows: int, micro_batches: int = 1) -> int:
        """Rounded up to equal shares. The rest is padding, so a batch means the same on any number of devices."""
        return rows + -rows % (self.mesh.size * micro_batches)

    def own_rows(self, rows: int) -> slice:
        """Those of `rows_to_hold` that this host's devices take."""
        share, hosts = rows // self.mesh.size, [device.process_index for device in self.mesh.devices]
        first = hosts.index(jax.process_index())
        return slice(first * share, (first + hosts.count(jax.process_index())) * share)

    def shard(self, batch: Batch, rows: int) -> Batch:
        """From the whole batch."""
        return self.assemble(jax.tree.map(lambda x: x[self.own_rows(rows)], batch), rows)

    def assemble(self, own: Batch, rows: int) -> Batch:
        """From each host's `own_rows`."""
        mine = self.own_rows(rows)
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self.by_row, x, (rows, *x.shape[1:])),
            own.with_rows(mine.stop - mine.start),
        )

    def split(self, shape: Sequence[int]) -> NamedSharding:
        """Along the longest axis that has equal shares. A vector is too small to be worth the messages."""
        axes = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if len(shape) < 2 or not axes:
            return self.everywhere
        return NamedSharding(self.mesh, PartitionSpec(*[None] * max(axes, key=shape.__getitem__), AXIS))

    def on_shares(self, function: Callable[[PyTree, Batch], Any], *, summed: bool) -> Callable[[PyTree, Batch], Any]:
        """Runs `function(weights, rows)` on each device. All get its results, added up or else joined row by row."""

        def run(weights: PyTree, batch: Batch) -> Any:
            result = function(weights, batch)
            return jax.lax.psum(result, AXIS) if summed else jax.lax.all_gather(result, AXIS, tiled=True)

        specs = self.everywhere.spec, self.by_row.spec
        return jax.shard_map(run, mesh=self.mesh, in_specs=specs, out_specs=self.everywhere.spec, check_vma=False)
