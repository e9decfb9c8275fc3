"""Prints the rows of one case, or with no argument the versions and the device."""

import functools
import importlib.util
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from benchmarks.step_models import MODELS
from device_check.cases import CASES
from device_check.report import OPS, STEPS

# Of the largest error, as a share of the largest value.
TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}
STEP_TOLERANCE = 2e-3
# By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.
PRODUCTS = {"gpu": 5e-3, "tpu": 3e-2}


def figure(x):
    return np.format_float_positional(x, 3, fractional=False, trim="-")


def error(got, expected):
    """The largest over all arrays; inf if any number is NaN or infinite on one side only."""
    worst = 0.0
    for x, y in zip(got, expected, strict=True):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        finite = np.isfinite(y)
        if x.shape != y.shape or (np.isfinite(x) != finite).any():
            return np.inf
        largest = np.abs(y[finite]).max(initial=1e-30)
        worst = max(worst, np.abs(x[finite] - y[finite]).max(initial=0) / largest)
    return worst


def judge(worst, limit):
    return "ok" if worst <= limit else f"FAILED: an error above {limit:g}"


def milliseconds(call):
    """The median of up to 20 calls, after one to warm up."""
    call()
    times = []
    while len(times) < 20 and sum(times) < 0.3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def with_gradient(fn):
    def both(floats, ints, cotangent):
        result, pull = jax.vjp(lambda *floats: fn(*floats, *ints), *floats)
        return result, *pull(cotangent.astype(result.dtype))

    return both


def reference(case):
    """A cotangent, and the result and gradients in float64 on the CPU."""
    shape = jax.eval_shape(case.fn, *case.floats, *case.ints).shape
    cotangent = np.random.default_rng(1).integers(-8, 9, shape).astype(np.float32)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        floats = [x.astype(np.float64) for x in case.floats]
        return cotangent, jax.device_get(
            jax.jit(with_gradient(case.fn))(floats, case.ints, cotangent)
        )


def torch_device():
    """torch's name for JAX's device, or None if torch cannot use it."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(
        jax.default_backend()
    )


def torch_times(case, dtype, expected, cotangent):
    """Forward and with gradient, by the fastest formulation that runs and agrees."""
    import torch

    device = torch_device()
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # As JAX's.
    on_device = functools.partial(torch.tensor, device=device, dtype=getattr(torch, dtype))
    floats = [on_device(np.nan_to_num(x), requires_grad=True) for x in case.floats]
    cotangent, times = on_device(cotangent), []

    def call(fn, gradient):
        with torch.set_grad_enabled(gradient):
            result = fn(*floats)
        if gradient:
            torch.autograd.grad(result, floats, cotangent[: len(result)].to(result.dtype))
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    for peer in case.peers:
        try:
            fn = peer(torch, *(torch.tensor(x, device=device).long() for x in case.ints))
            result = call(fn, False).float().cpu()
            if error([result], [expected[: len(result)]]) < 0.1:
                times.append([milliseconds(functools.partial(call, fn, x)) for x in (False, True)])
        except (RuntimeError, ValueError):  # torch lacks this formulation for the device or dtype.
            continue
    return [figure(min(x)) for x in zip(*times, strict=True)] or ["", ""]


def measure(case, fn, dtype, expected, cotangent, has_peer):
    floats = [jnp.asarray(x, dtype) for x in case.floats]
    ints, on_device = jax.device_put((case.ints, cotangent))
    start = time.perf_counter()
    both = jax.jit(with_gradient(fn)).lower(floats, ints, on_device).compile()
    seconds, forward = time.perf_counter() - start, jax.jit(fn)
    calls = functools.partial(forward, *floats, *ints), lambda: both(floats, ints, on_device)
    result, *gradients = calls[1]()
    errors = error([calls[0](), result], expected[:1] * 2), error(gradients, expected[1:])
    ms = [figure(milliseconds(lambda call=call: jax.block_until_ready(call()))) for call in calls]
    theirs = torch_times(case, dtype, expected[0], cotangent) if has_peer else ["", ""]
    limit = max(TOLERANCE[dtype], PRODUCTS.get(jax.default_backend(), 0) * case.has_products)
    cells = [f"{x:.0e}" for x in errors] + [ms[0], theirs[0], ms[1], theirs[1], f"{seconds:.1f}"]
    return cells, judge(max(errors), limit)


def fused_kernel():
    """The `implementation` that this device has, if any."""
    if "NVIDIA" in jax.devices()[0].device_kind:
        return "cudnn"
    return "splash" if jax.default_backend() == "tpu" else None


def step_row(name):
    """The loss and its gradient beside plain JAX's, at the model's largest size."""
    model = MODELS[name]
    size = model.sizes[-1]
    step = model.build(**size)

    def run(loss, batches):
        """The sum of the results, the milliseconds, and the seconds to compile."""
        args = jax.device_put([(step.params, *batch) for batch in batches])
        start = time.perf_counter()
        programs = [jax.jit(jax.value_and_grad(loss)).lower(*x).compile() for x in args]
        seconds = time.perf_counter() - start

        def call():
            return jax.block_until_ready([fn(*x) for fn, x in zip(programs, args, strict=True)])

        total = jax.tree.map(lambda *xs: sum(xs), *call())
        return jax.tree.leaves(total), milliseconds(call), seconds

    got, ms, seconds = run(step.ours, [step.batch])
    expected, plain_ms, plain_seconds = run(step.theirs, step.batches)
    worst = error(got, expected)
    # Both sides round, through several layers.
    limit = max(STEP_TOLERANCE, 4 * PRODUCTS.get(jax.default_backend(), 0))
    cells = [f"{worst:.0e}", figure(ms), figure(plain_ms), f"{seconds:.1f}", f"{plain_seconds:.1f}"]
    return STEPS.row(model.title.format(**size), step.peer, *cells, result=judge(worst, limit))


def rows(name):
    if name in MODELS:
        yield step_row(name)
        return
    backend = jax.default_backend()
    case = CASES[name](1 if backend == "cpu" else 4)
    cotangent, expected = reference(case)
    runs = [(dtype, case.fn, dtype, bool(case.peers and torch_device())) for dtype in TOLERANCE]
    if (kernel := fused_kernel()) in case.fused:
        runs.append((f"bfloat16, {kernel}", case.fused[kernel], "bfloat16", False))
    for label, fn, dtype, has_peer in runs:
        try:
            cells, result = measure(case, fn, dtype, expected, cotangent, has_peer)
            yield OPS.row(name, label, *cells, result=result)
        except Exception as failure:
            yield OPS.row(name, label, result=f"FAILED: {type(failure).__name__}: {failure}")


def setup():
    peer = f"torch {sys.modules['torch'].__version__}" if torch_device() else "no torch for it"
    device = jax.devices()[0].device_kind
    return f"{device}; jaxseq {js.__version__}, jax {jax.__version__}, {peer}."


if __name__ == "__main__":
    for line in rows(sys.argv[1]) if sys.argv[1:] else [setup()]:
        print(line)
