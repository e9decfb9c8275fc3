"""Compiles with XLA's own GPU back end for an H100 that is not there, and counts what comes out."""

import dataclasses
import functools
import re
from collections import Counter

import jax
from jax.experimental import topologies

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

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPCODE = re.compile(r" = .*?\s([a-z][a-z-]*)\(")
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}


@dataclasses.dataclass(frozen=True)
class Loop:
    """One trip."""

    launches: int
    products: int


@dataclasses.dataclass(frozen=True)
class Program:
    launches: int
    """With every trip of the loops whose bound is known, and none of the others."""
    loops: list[Loop]
    """Those that hold no other."""
    waits: int
    """Conditionals, and loops whose bound is data. At each, the device waits for the host."""
    sorts: int
    top_ks: int
    half_atomics: int
    unordered_sums: int
    """Scatters that add or multiply floats in an order that varies."""
    scratch: int


@functools.cache
def _device():
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def build(fn, *args, **jit_options):
    """The executable of `fn`, for pytrees of `ShapeDtypeStruct`."""
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_device()), args)
    lowered = jax.jit(fn, **jit_options).lower(*args)
    return lowered.compile({"xla_gpu_autotune_level": 0})  # Tuning would run kernels.


def _is_half_atomic(line):
    return bool(re.search(r"= b?f16\[.* scatter\(", line)) and "unique_indices=true" not in line


def _is_unordered_sum(line, bodies):
    combine = re.search(r"= b?f\d+\[.* scatter\(.*to_apply=%([\w.-]+)", line)
    collides = combine and "unique_indices=true" not in line
    return bool(collides and re.search(r" (add|multiply)\(", bodies[combine[1]]))


def count(executable):
    text = executable.as_text()
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}
    seen, loops = Counter(), []

    def called(line):
        return [name for name in re.findall(r"%([\w.-]+)", line) if name in bodies]

    def launches_of_loop(line):
        others, products = len(loops), seen["products"]
        body = launches_in(re.search(r"body=%([\w.-]+)", line)[1])
        if len(loops) == others:
            loops.append(Loop(body, seen["products"] - products))
        trips = re.search(r"known_trip_count\W+n\W+(\d+)", line)
        seen["waits"] += not trips
        return int(trips[1]) * body if trips else 0

    def launches_of(line):
        opcode = _OPCODE.search(line)[1]
        if opcode in _NO_LAUNCH or opcode.endswith("-done"):
            return 0
        if opcode == "while":
            return launches_of_loop(line)
        if opcode in ("conditional", "call"):
            seen["waits"] += opcode == "conditional"
            return max(map(launches_in, called(line.split("(", 1)[1])))
        target = "".join(re.findall(r'custom_call_target="([^"]+)"', line)).lower()
        fused = "".join(bodies[name] for name in re.findall(r"calls=%([\w.-]+)", line))
        seen["sorts"] += opcode == "sort" or "sort" in target or " sort(" in fused
        seen["products"] += "cublas" in target or " dot(" in fused
        seen["top_ks"] += "topk" in target
        return 1

    def launches_in(name):
        return sum(map(launches_of, bodies[name].splitlines()))

    launches = launches_in(next(name for entry, name, _ in found if entry))
    return Program(
        launches,
        loops,
        seen["waits"],
        seen["sorts"],
        seen["top_ks"],
        sum(map(_is_half_atomic, text.splitlines())),
        sum(_is_unordered_sum(line, bodies) for line in text.splitlines()),
        executable.memory_analysis().temp_size_in_bytes,
    )
