"""Settings shared by all tests."""

import gc
import os
from pathlib import Path

import jax
from hypothesis import settings

pytest_plugins = ["tests.selection"]

# XLA then reads its flags anew for every program, which the fixture `unoptimized` needs.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_flags_reset=true"
jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes many objects, and records where each one came from.
gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Over half of the time is compilation. A program that is found here still counts as compiled.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / "build/compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# The references assume full float32 products, which accelerators do not default to.
jax.config.update("jax_default_matmul_precision", "highest")


settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=400, deadline=None)
settings.load_profile("quick")
