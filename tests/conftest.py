import os

import jax
import pytest

from jaxseq._base import platform as dispatcher

_FLAGS = os.environ["XLA_FLAGS"]


def _compile_cheaply(cheap):
    """XLA keeps the last value of a flag, so going back has to name the defaults."""
    flags = [_FLAGS, f"--xla_cpu_parallel_codegen_split_count={1 if cheap else 32}"]
    if jax.__version_info__ < (0, 11):
        flags.append(f"--xla_cpu_use_fusion_emitters={str(not cheap).lower()}")
    os.environ["XLA_FLAGS"] = " ".join(flags)
    jax.config.update("jax_disable_most_optimizations", cheap)


@pytest.fixture(scope="module")
def unoptimized():
    """For wide tables, whose time is all compilation. Other modules compile as users do."""
    _compile_cheaply(True)
    yield
    _compile_cheaply(False)


@pytest.fixture(params=list(dispatcher.PLATFORMS))
def platform(request):
    """Runs a test on each platform's kernels."""
    with dispatcher.force(request.param):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of them in one process would exhaust its memory mappings."""
    yield
    jax.clear_caches()
