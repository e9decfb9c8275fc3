"""A Llama decoder on `[N, features]`: the tokens of all sequences, end to end.

By default it loads SmolLM2-135M-Instruct, by Hugging Face (Allal et al., 2025; Apache 2.0).
"""

import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from examples.pretrained import locate, require

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A layer's weights, each joined from those of a checkpoint. Matrices are `[inputs, outputs]`.
LAYER = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


class Config(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope_theta: float
    max_length: int


def rms_norm(x, scale, epsilon):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale


def forward(params, config, ids, positions, attend, cache=None):
    """The final hidden states `[N, D]` of the tokens `ids` at `positions`, and the cache.

    Only `attend(cache, layer, q, k, v) -> (cache, result)` knows where the sequences end.
    """
    frequencies = config.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    angles = positions[:, None, None] * frequencies.astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def block(carry, layer):
        (x, cache), (index, stored) = carry, layer
        w = jax.tree.map(lambda w: w.astype(jnp.float32), stored)
        qkv = rms_norm(x, w["attention_norm"], config.epsilon) @ w["qkv"]
        heads = qkv.reshape(len(x), -1, config.head_size)
        q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], 1)
        cache, mixed = attend(cache, index, rotate(q), rotate(k), v)
        x += mixed.reshape(len(x), -1) @ w["out"]
        gate, up = jnp.split(rms_norm(x, w["mlp_norm"], config.epsilon) @ w["gate_up"], 2, 1)
        return (x + (jax.nn.silu(gate) * up) @ w["down"], cache), None

    # Training keeps the products, and recomputes the rest.
    block = jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
    layers = jnp.arange(config.layers), params["layers"]
    (x, cache), _ = jax.lax.scan(block, (params["embed"][ids].astype(jnp.float32), cache), layers)
    return rms_norm(x, params["norm"], config.epsilon), cache


def logits(params, hidden):
    return hidden @ params["head"]


def load(name=MODEL):
    """The params and the `Config`. The layers keep their saved dtype until they are used."""
    (path,) = locate(name, ["config.json"])
    given = json.loads(path.read_bytes())
    require(name, {"model_type": given.get("model_type")}, model_type=["llama"])
    require(name, given, hidden_act=["silu"], attention_bias=[False], mlp_bias=[False])
    require(name, given, rope_scaling=[None], rope_interleaved=[False], quantization_config=[None])
    rope = {**given, **(given.get("rope_parameters") or {})}  # Its place since transformers 5.
    require(name, rope, rope_type=["default"], type=["default"], partial_rotary_factor=[1, None])
    heads = given["num_attention_heads"]
    config = Config(
        layers=given["num_hidden_layers"],
        heads=heads,
        kv_heads=given.get("num_key_value_heads") or heads,
        head_size=given.get("head_dim") or given["hidden_size"] // heads,
        epsilon=given.get("rms_norm_eps", 1e-6),
        rope_theta=float(rope.get("rope_theta", 10_000)),
        max_length=given.get("max_position_embeddings", 2048),
    )

    stored = safetensors.numpy.load_file(*locate(name, ["model.safetensors"]))

    def join(layer, parts):
        return np.concatenate([stored[f"model.layers.{layer}.{part}.weight"] for part in parts]).T

    layers = {key: np.stack([join(i, x) for i in range(config.layers)]) for key, x in LAYER.items()}
    embed = stored["model.embed_tokens.weight"]
    head = embed if given.get("tie_word_embeddings", False) else stored["lm_head.weight"]
    params = {"embed": embed, "layers": layers, "norm": stored["model.norm.weight"]}
    return jax.device_put({**params, "head": head.T.astype(np.float32)}), config
