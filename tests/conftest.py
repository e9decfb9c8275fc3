import contextlib
import os

import jax
import pytest

from tests.support import cheap_options, kernels_of

_FLAGS = os.environ["XLA_FLAGS"]


def _set_cheap(cheap):
    """XLA keeps the last value of a flag, so going back has to name the defaults."""
    flags = [f"--{name}={str(value).lower()}" for name, value in cheap_options(cheap).items()]
    os.environ["XLA_FLAGS"] = " ".join([_FLAGS, *flags])
    jax.config.update("jax_disable_most_optimizations", cheap)


@contextlib.contextmanager
def _compiling_cheaply():
    before = jax.config.read("jax_disable_most_optimizations")
    _set_cheap(True)
    yield
    _set_cheap(before)


@pytest.fixture(scope="module")
def unoptimized():
    """For wide tables, whose time is all compilation. Other modules compile as users do."""
    with _compiling_cheaply():
        yield


@pytest.fixture(params=["cpu", "tpu"])
def platform(request):
    """Runs a test on a CPU's kernels and a TPU's. `support.on_every_platform` adds a GPU's.

    No user runs one device's kernels on another, so optimizing those would show nothing.
    """
    native = request.param == jax.default_backend()
    with (
        kernels_of(request.param),
        contextlib.nullcontext() if native else _compiling_cheaply(),
    ):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of them in one process would exhaust its memory mappings."""
    yield
    jax.clear_caches()
