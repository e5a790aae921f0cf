"""The mesh: devices, on any host, take equal shares of a batch, and may split each sequence between them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxattn.errors import InputError
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.model.batch import Batch

DATA = "data"
TIME = "time"
AXES = DATA, TIME


class Devices:
    def __init__(self, devices: Sequence[jax.Device] | None = None, sequence_shards: int = 1) -> None:
        # In the order of their hosts, so that a host's sequences lie together.
        ordered = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        if len(ordered) % sequence_shards:
            raise InputError(f"train.sequence_shards={sequence_shards} must divide the {len(ordered)} devices")
        self.mesh = Mesh(np.array(ordered).reshape(-1, sequence_shards), AXES)
        self.data_shards, self.sequence_shards = self.mesh.devices.shape
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.by_sequence = NamedSharding(self.mesh, PartitionSpec(DATA))

    def __str__(self) -> str:
        return f"{self.mesh.size} x {self.mesh.devices[0, 0].device_kind}"

    def with_sequence_shards(self, count: int) -> "Devices":
        return Devices(list(self.mesh.devices.flat), count)

    def sequence_shard(self, batch: Batch) -> SequenceShard | None:
        """Returns this device's part of the time axis, if that is split. Call it under `shard_map`."""
        return SequenceShard(TIME, jnp.asarray(batch.segment_ids)) if self.sequence_shards > 1 else None

    def micro_batches(self, sequences: int, wanted: int) -> int:
        """Returns how many micro-batches there are. A device with fewer sequences than `wanted` takes one at a time."""
        sequences_per_device = math.ceil(sequences / self.data_shards)
        return min(wanted, sequences_per_device)

    def padded_batch(self, sequences: int, micro_batches: int = 1) -> int:
        """Rounds a batch up to equal shares. The rest is padding, so a batch means the same on any devices."""
        shares = self.data_shards * self.micro_batches(sequences, micro_batches)
        return math.ceil(sequences / shares) * shares

    def own_sequences(self, sequences: int) -> slice:
        """Returns which sequences of a padded batch this host's devices take."""
        per_shard = sequences // self.data_shards
        local = set(self.mesh.local_devices)
        local_shards = [index for index, devices in enumerate(self.mesh.devices) if local.intersection(devices)]
        return slice(local_shards[0] * per_shard, (local_shards[-1] + 1) * per_shard)

    def shard(self, batch: Batch, sequences: int) -> Batch:
        """Puts a batch on the devices, padded to that many sequences. Every host passes all of it."""
        rows = self.own_sequences(sequences)
        return self.assemble(jax.tree.map(lambda x: x[rows], batch), sequences)

    def assemble(self, local_batch: Batch, sequences: int) -> Batch:
        """Puts a batch on the devices, padded to that many sequences. Each host passes only its `own_sequences`."""

        def global_array(local: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(self.by_sequence, local, (sequences, *local.shape[1:]))

        rows = self.own_sequences(sequences)
        return jax.tree.map(global_array, local_batch.with_sequences(rows.stop - rows.start))

    def split(self, shape: Sequence[int]) -> NamedSharding:
        """Returns how FSDP shards a weight of that shape."""
        axis = split_axis(shape, self.mesh.size)
        if axis is None:
            return self.everywhere
        unsplit_axes = [None] * axis
        return NamedSharding(self.mesh, PartitionSpec(*unsplit_axes, AXES))

    def on_shares(self, function: Callable[[PyTree, Batch], Any]) -> Callable[[PyTree, Batch], Any]:
        """Runs `function(weights, sequences)` on each device. All get its results, joined sequence by sequence."""

        def run(weights: PyTree, batch: Batch) -> Any:
            return jax.lax.all_gather(function(weights, batch), DATA, tiled=True)

        specs = self.everywhere.spec, self.by_sequence.spec
        return jax.shard_map(run, mesh=self.mesh, in_specs=specs, out_specs=self.everywhere.spec, check_vma=False)


def split_axis(shape: Sequence[int], devices: int) -> int | None:
    """Returns the axis that FSDP splits: the longest that has equal shares, if any has."""
    if len(shape) < 2:  # a vector is too small to be worth the messages
        return None
    divisible = [axis for axis, size in enumerate(shape) if size % devices == 0]
    return max(divisible, key=lambda axis: shape[axis], default=None)
