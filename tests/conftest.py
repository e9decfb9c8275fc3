import jax
import pytest

from jaxseq._base import platform as dispatcher


@pytest.fixture(scope="module")
def unoptimized():
    """For wide tables, whose time is all compilation. Other tests compile as users do."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=["cpu", "gpu"])
def platform(request):
    """Runs a test on each platform's kernels. See `table.OWN_ON_TPU` for the third."""
    with dispatcher.force(request.param):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of them in one process would exhaust its memory mappings."""
    yield
    jax.clear_caches()
