import jax
import pytest


@pytest.fixture(scope="module")
def unoptimized():
    """For wide tables, whose time is all compilation."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of them in one process would exhaust its memory mappings."""
    yield
    jax.clear_caches()
