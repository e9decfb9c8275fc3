"""Compiles with XLA's own GPU back end for an H100 that is not there."""

import functools

import jax
from jax.experimental import topologies

from tests.accelerators import hlo

# NVIDIA's published figures for the H100 SXM, in the form of XLA's GpuTargetConfigProto.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3350 * 10**9,
    "device_memory_size": 85 * 10**9,
    "cuda_compute_capability": "{ major: 9 minor: 0 }",
}
_TARGET = f"""
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _DEVICE.items())} }}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@functools.cache
def _device():
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def build(fn, *args, **jit_options):
    """The executable of `fn`, for pytrees of `ShapeDtypeStruct`."""
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_device()), args)
    lowered = jax.jit(fn, **jit_options).lower(*args)
    return lowered.compile({"xla_gpu_autotune_level": 0})  # Tuning would run kernels.


def program(fn, *args, **jit_options):
    """The entry computation of `fn`, and its scratch in bytes."""
    executable = build(fn, *args, **jit_options)
    return hlo.parse(executable.as_text()), executable.memory_analysis().temp_size_in_bytes
