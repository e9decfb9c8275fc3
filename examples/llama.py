"""A Llama decoder on `[N, features]`: the tokens of all sequences, end to end.

By default it loads SmolLM2-135M-Instruct, by Hugging Face (Allal et al., 2025; Apache 2.0).
"""

import jax
import jax.numpy as jnp
import numpy as np

from examples.pretrained import load_config, read_weights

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
SUPPORTED = {"model_type": ["llama"], "hidden_act": ["silu"], "rope_type": ["default"]}
SUPPORTED |= {key: [False] for key in ("attention_bias", "mlp_bias", "rope_interleaved")}


def rms_norm(x, scale, epsilon):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale


def forward(params, config, ids, positions, attend, cache=None):
    """The final hidden states `[N, D]` of the tokens `ids` at `positions`, and the cache.

    Only `attend(cache, layer, q, k, v) -> (cache, result)` knows where the sequences end.
    """
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = positions[:, None, None] * frequencies.astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    splits = np.cumsum([config.num_attention_heads, config.num_key_value_heads])

    def rotate(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def block(carry, layer):
        (x, cache), (index, stored) = carry, layer
        w = jax.tree.map(lambda w: w.astype(jnp.float32), stored)
        qkv = rms_norm(x, w["attention_norm"], config.rms_norm_eps) @ w["qkv"]
        q, k, v = jnp.split(qkv.reshape(len(x), -1, config.head_dim), splits, 1)
        cache, mixed = attend(cache, index, rotate(q), rotate(k), v)
        x += mixed.reshape(len(x), -1) @ w["out"]
        gate, up = jnp.split(rms_norm(x, w["mlp_norm"], config.rms_norm_eps) @ w["gate_up"], 2, 1)
        return (x + (jax.nn.silu(gate) * up) @ w["down"], cache), None

    # Training keeps the products, and recomputes the rest.
    block = jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
    layers = jnp.arange(config.num_hidden_layers), params["layers"]
    (x, cache), _ = jax.lax.scan(block, (params["embed"][ids].astype(jnp.float32), cache), layers)
    return rms_norm(x, params["norm"], config.rms_norm_eps), cache


def logits(params, hidden):
    return hidden @ params["head"]


def load(name=MODEL):
    """The params and the config. The layers keep their saved dtype until they are used."""
    config = load_config(name, **SUPPORTED, partial_rotary_factor=[1, None])
    stored, ends = read_weights(name), ["model.embed_tokens.weight", "lm_head.weight"]
    found = [stored[key] for key in ends if key in stored]
    if len(found) < (1 if config.tie_word_embeddings else 2):
        raise SystemExit(f"{name} needs {' and '.join(ends)}, or one and tie_word_embeddings.")
    embed, head = found[0], found[-1]  # transformers ties them only if just one is stored.

    def join(layer, parts):
        return np.concatenate([stored[f"model.layers.{layer}.{part}.weight"] for part in parts]).T

    depth = range(config.num_hidden_layers)
    layers = {key: np.stack([join(i, parts) for i in depth]) for key, parts in LAYER.items()}
    params = {"embed": embed, "layers": layers, "norm": stored["model.norm.weight"]}
    return jax.device_put({**params, "head": head.T.astype(np.float32)}), config
