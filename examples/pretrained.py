"""What the examples with a pretrained transformer share: loading it, and its layers."""

import contextlib
import json
import os
import types
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy

import jaxseq as js

# Or importing it warns that torch is missing, which its tokenizers and configs do not need.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
import transformers
from transformers.utils.hub import cached_file, get_checkpoint_shard_files, has_file


@contextlib.contextmanager
def loading(name):
    try:
        yield
    except Exception as error:  # The libraries' errors have no other base class in common.
        raise SystemExit(
            f"Cannot load {name}: {error}\n--model takes a name on Hugging Face's hub, or a folder "
            "with a model's config, tokenizer and safetensors weights. Its own code is never run."
        ) from error


def from_pretrained(auto_class, name):
    with loading(name):
        return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name):
    tokenizer = from_pretrained("AutoTokenizer", name)
    # Given no vocabulary, transformers makes a tokenizer of the special tokens alone.
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise SystemExit(f"{name} has no vocabulary. Add the model's tokenizer.json.")
    return tokenizer


def load_generation_config(name):
    with loading(name):
        if has_file(name, "generation_config.json"):
            return transformers.GenerationConfig.from_pretrained(name)
        return transformers.GenerationConfig.from_model_config(read_json(name, "config.json"))


def read_json(name, file):
    """`{}` if the model has no such file."""
    with loading(name):
        text = Path(cached_file(name, file)).read_bytes() if has_file(name, file) else "{}"
        return json.loads(text)


def read_weights(name, dtype=None):
    whole, index = "model.safetensors", "model.safetensors.index.json"
    with loading(name):
        if has_file(name, index) and not has_file(name, whole):
            paths, _ = get_checkpoint_shard_files(name, cached_file(name, index))
        else:
            paths = [cached_file(name, whole)]
        shards = map(safetensors.numpy.load_file, paths)
        return {key: np.asarray(x, dtype) for shard in shards for key, x in shard.items()}


def require(name, settings, **supported):
    """Refuses a setting that the example does not implement. One that is absent is the default."""
    for key, values in supported.items():
        if key in settings and settings[key] not in values:
            raise SystemExit(
                f"{name} has {key}={settings[key]!r}, but this example implements only "
                f"{' or '.join(map(repr, values))}."
            )


class Config(types.SimpleNamespace):
    def __hash__(self):  # Unlike transformers' own, so that it can be a static argument of `jit`.
        return hash(self.model_type)


def load_config(name, **supported):
    settings = from_pretrained("AutoConfig", name).to_dict()
    settings |= settings.get("rope_parameters") or {}
    require(name, settings, **supported, quantization_config=[None])
    return Config(**{key: x for key, x in settings.items() if not key.startswith("_")})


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
