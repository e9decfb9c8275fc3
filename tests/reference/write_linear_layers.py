"""Stores the results of transformers' Mamba-2 and Gated DeltaNet layers, on each sequence alone.

The weights get the names and layouts of `docs/linear-attention.md`.
Needs the extra `benchmarks`: python -m tests.reference.write_linear_layers
"""

import json
from pathlib import Path

import numpy as np

STORED = Path(__file__).with_name("linear_layers.json")
LENGTHS, WIDTH, GROUPS, HEADS, KEYS, VALUES = [70, 1, 33, 4], 8, 2, 4, 3, 4


def mamba2():
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    sizes = {"num_heads": HEADS, "head_dim": VALUES, "state_size": KEYS, "n_groups": GROUPS}
    layer = Mamba2Mixer(Mamba2Config(hidden_size=WIDTH, chunk_size=16, **sizes), 0)

    def rename(w):
        return {"in": w["in_proj.weight"].T, "conv_bias": w["conv1d.bias"], "D": w["D"]}

    return layer, rename


def gated_delta_net():
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    sizes = {"num_key_heads": GROUPS, "num_value_heads": HEADS}
    sizes |= {"key_head_dim": KEYS, "value_head_dim": VALUES}
    config = qwen.Qwen3NextConfig(hidden_size=WIDTH, **{f"linear_{k}": x for k, x in sizes.items()})

    def split(weight, *sizes):
        """A checkpoint interleaves the projections by key head."""
        parts = np.split(weight.T.reshape(WIDTH, GROUPS, -1), np.cumsum(sizes), 2)
        return [part.reshape(WIDTH, -1) for part in parts]

    def rename(w):
        *qkv, gate = split(w["in_proj_qkvz.weight"], KEYS, KEYS, HEADS // GROUPS * VALUES)
        beta, dt = split(w["in_proj_ba.weight"], HEADS // GROUPS)
        return {"qkv": np.hstack(qkv), "gate": gate, "beta": beta, "dt": dt}

    return qwen.Qwen3NextGatedDeltaNet(config, 0), rename


def main():
    import torch
    import transformers

    rng, stored = np.random.default_rng(0), {"transformers": transformers.__version__}
    x = rng.standard_normal((sum(LENGTHS), WIDTH)).round(2)
    stored["x"] = x.tolist()
    for build in (mamba2, gated_delta_net):
        layer, rename = build()
        w = {k: rng.normal(0, 0.5, v.shape).round(2) for k, v in layer.state_dict().items()}
        w["A_log"] = np.array([-4, -2, 0, 2.0])  # From a long memory to a strong decay.
        layer.load_state_dict({k: torch.tensor(v) for k, v in w.items()})
        inputs = torch.tensor(x, dtype=torch.float32, requires_grad=True)
        out = torch.cat([layer.eval()(seq[None])[0] for seq in inputs.split(LENGTHS)])
        (grad,) = torch.autograd.grad(out.sin().sum(), inputs)
        weights = rename(w) | {"conv": w["conv1d.weight"].T, "out": w["out_proj.weight"].T}
        weights |= {"A_log": w["A_log"], "dt_bias": w["dt_bias"], "norm": w["norm.weight"]}
        stored[build.__name__] = {
            "weights": {name: value.tolist() for name, value in weights.items()},
            "out": out.double().detach().numpy().round(6).tolist(),
            "gradient": grad.double().numpy().round(6).tolist(),
        }
    STORED.write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main()
