"""What the examples with a pretrained transformer share: loading it, and its layers."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy

import jaxseq as js


@contextlib.contextmanager
def downloading(name, files):
    try:
        yield
    except Exception as error:  # The client raises those of its own, of httpx and of the system.
        raise SystemExit(
            f"{name} is no folder, and could not be downloaded: {error}\n"
            f"To use a copy, pass --model FOLDER, a folder with {', '.join(files)}."
        ) from error


def download(name, files):
    with downloading(name, files):
        return [Path(huggingface_hub.hf_hub_download(name, file)) for file in files]


def locate(name, files):
    """The files of the model in a folder, or else of the one of that name on Hugging Face's hub."""
    paths = [Path(name, file) for file in files] if Path(name).is_dir() else download(name, files)
    if missing := [path.name for path in paths if not path.is_file()]:
        raise SystemExit(f"The folder {name} lacks {', '.join(missing)}.")
    return paths


def read_optional(name, files):
    """The text of each of these files, or None if the model has no such file."""
    folder = name
    if not Path(name).is_dir():
        with downloading(name, files):
            folder = huggingface_hub.snapshot_download(name, allow_patterns=files)
    paths = [Path(folder, file) for file in files]
    return [path.read_text("utf-8") if path.is_file() else None for path in paths]


def read_settings(name, files):
    """What each of these JSON files holds, or `{}` if the model has no such file."""
    return [json.loads(text or "{}") for text in read_optional(name, files)]


def require(name, settings, **supported):
    """Refuses a setting that the example does not implement. One that is absent is the default."""
    for key, values in supported.items():
        if key in settings and settings[key] not in values:
            raise SystemExit(
                f"{name} has {key}={settings[key]!r}, but this example implements only "
                f"{' or '.join(map(repr, values))}."
            )


def read_weights(path):
    """In float32, whatever they were saved in."""
    stored = safetensors.numpy.load_file(path)
    return jax.device_put({name: x.astype(np.float32, copy=False) for name, x in stored.items()})


def gelu(x):
    return x * (1 + jax.lax.erf(x / 2**0.5)) / 2


class Layers(NamedTuple):
    """Layers on `[N, features]`, by their names in a torch checkpoint."""

    weights: dict
    epsilon: float

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        x = (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True) + self.epsilon)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def encoder(self, prefix, names, x, sequences, heads):
        """One block, with its norms last. Only attention needs to know of the `sequences`."""
        query, key, value, mix, first_norm, up, down, last_norm = (f"{prefix}.{y}" for y in names)
        # The softmax cancels the keys' bias, which is large in some layers and costs precision.
        qkv = self.dense(query, x), x @ self.weights[f"{key}.weight"].T, self.dense(value, x)
        shape = len(x), heads, x.shape[1] // heads
        mixed = js.attention(*(sequences.with_values(y.reshape(shape)) for y in qkv))
        x = self.norm(first_norm, x + self.dense(mix, mixed.values.reshape(x.shape)))
        return self.norm(last_norm, x + self.dense(down, gelu(self.dense(up, x))))
