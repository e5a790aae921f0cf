import pytest


@pytest.fixture
def interpreted_under_vmap(monkeypatch):
    """JAX's TPU interpreter forgets the grid axes that `vmap` adds when it looks for parallel ones, so it gets none."""
    name = "jax._src.pallas.mosaic.interpret.interpret_pallas_call._get_parallel_dim_semantics"
    monkeypatch.setattr(name, lambda parameters, axes: (False,) * axes)
