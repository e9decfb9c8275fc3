"""Stores what a release's users could have stored: `python write.py FOLDER`.

Run it with that release on the path. A folder is never written again.
"""

import dataclasses
import inspect
import json
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxseq as js


def ramp(*shape, dtype=np.float32):
    return jnp.asarray((np.arange(np.prod(shape)).reshape(shape) % 7 - 3) / 8, dtype)


def state(names=js.__all__):
    """One of every class that can be stored, in a release with these public names."""
    r = js.from_lengths(ramp(6, 3), [2, 0, 3])
    gru = ramp(3, 6), ramp(2, 6)
    lstm = (ramp(*shape, dtype=jnp.bfloat16) for shape in [(3, 8), (2, 8), (8,), (8,)])
    stored = {
        "ragged": r,
        "nested": js.Ragged(r, [0, 1, 3]),
        "top_k": js.top_k(r, 2),
        "batch": js.Batch({"x": r, "y": jnp.arange(3)}, jnp.array([True, False, True])),
        "gru": js.GRUParams(*gru, reset_after=False, activation=jax.nn.relu),
        "lstm": js.LSTMParams(*lstm),
    }
    if "Decoded" in names:
        stored["decoded"] = js.Decoded(r.with_values(jnp.arange(6)), ramp(3))
    return stored


@jax.jit
def model(state):
    outputs = js.gru(state["gru"], state["batch"].data["x"])[1]
    return state, js.top_k(js.softmax(outputs), 1), js.mean(state["nested"])


def _describe(member):
    """A callable's parameters as `[name, kind, default]`, or None for an attribute."""
    if not callable(member):
        return None

    def default(value):
        return None if value is inspect.Parameter.empty else getattr(value, "__name__", repr(value))

    parameters = inspect.signature(member).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in parameters]


def interface():
    """Every public name, and every member of the public classes."""
    found = {}
    for name in js.__all__:
        thing = getattr(js, name)
        found[name] = _describe(thing)
        if not inspect.isclass(thing):
            continue
        own = [vars(cls) for cls in thing.__mro__ if cls.__module__.startswith("jaxseq")]
        for member in sorted(set().union(*own)):
            special = member.startswith("__") and inspect.isfunction(getattr(thing, member, None))
            if special or not member.startswith("_"):
                described = _describe(getattr(thing, member))
                found[f"{name}.{member}"] = None if special else described
        if dataclasses.is_dataclass(thing):
            found |= {f"{name}.{field.name}": None for field in dataclasses.fields(thing)}
    return found


def main(folder):
    folder.mkdir()
    lines = [f"{json.dumps(name)}: {json.dumps(x)}" for name, x in interface().items()]
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "state.pickle").write_bytes(pickle.dumps(state()))
    (folder / "model.export").write_bytes(jax.export.export(model)(state()).serialize())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.absolute() / "checkpoint", state())
    # Only its presence counts, and Orbax writes the folder's path into it.
    (folder / "checkpoint" / "commit_success.txt").write_text("")


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps file paths out of the export.
    main(Path(sys.argv[1]))
