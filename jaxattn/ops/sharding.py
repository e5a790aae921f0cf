"""Runs a backend once per shard of an explicitly sharded batch, so that no backend has to know of meshes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def on_each_shard(implementation: Callable[[Any], Any], call: Any) -> Any:
    """Every array in `call` and in the result leads with the batch axis; the call's first array gives the sharding."""
    sharding = jax.typeof(jax.tree.leaves(call)[0]).sharding
    if sharding.spec[0] is None:
        return implementation(call)
    rows = PartitionSpec(sharding.spec[0])
    call = jax.sharding.reshard(call, sharding.update(spec=rows))
    return jax.shard_map(implementation, mesh=sharding.mesh, in_specs=rows, out_specs=rows, check_vma=False)(call)
