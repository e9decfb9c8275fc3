"""Stores what transformers gives for SmolLM2, and for a tiny Llama with other settings.

Needs the extra `benchmarks`: python -m tests.reference.write_llama
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from examples.llama import MODEL

STORED = Path(__file__).with_name("llama.json")
NEW_TOKENS, STRIDE = 12, 193  # Of the vocabulary, every 193rd logit is stored.
TEXTS = [
    "What is the capital of France?",
    "Ünïcödé and 漢字: which scripts are these?",
    "Continue the list. " + " ".join(f"Step {i} comes next." for i in range(50)),
    "Hi",
]
TINY = {
    "model_type": "llama",
    "vocab_size": 40,
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 30.0},
    "max_position_embeddings": 400,
    "tie_word_embeddings": False,
}
TINY_PROMPTS = [[(7 * i + n) % 40 for i in range(n)] for n in (1, 300, 9, 30, 2)]
# Other ways to store the tiny model, as arguments of `write_tiny`.
VARIANTS = {
    "tied, with another head": {"tie_word_embeddings": True},
    "tied, with no head": {"tie_word_embeddings": True, "without": "lm_head"},
    "tied, with only a head": {"tie_word_embeddings": True, "without": "model.embed_tokens"},
    "default rope_scaling": {"rope_scaling": {"type": "default"}, "rope_theta": 7},
    "sharded": {"shards": 3},
}


def write_tiny(folder, without=None, shards=1, **settings):
    layer = {"input_layernorm": (12,), "post_attention_layernorm": (12,)}
    layer |= {"self_attn.q_proj": (24, 12), "self_attn.o_proj": (12, 24)}
    layer |= {f"self_attn.{x}_proj": (12, 12) for x in "kv"}
    layer |= {"mlp.gate_proj": (20, 12), "mlp.up_proj": (20, 12), "mlp.down_proj": (12, 20)}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (40, 12), "model.norm": (12,), "lm_head": (40, 12)}
    rng = np.random.RandomState(0)  # Its stream is the same in every NumPy.
    weights = {f"{name}.weight": np.float32(rng.normal(0, 0.5, x)) for name, x in shapes.items()}
    weights.pop(f"{without}.weight", None)
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    where = dict(zip(weights, itertools.cycle(files if shards > 1 else ["model.safetensors"])))
    for file in set(where.values()):
        shard = {name: x for name, x in weights.items() if where[name] == file}
        safetensors.numpy.save_file(shard, Path(folder, file), {"format": "pt"})
    if shards > 1:
        index = json.dumps({"metadata": {}, "weight_map": where})
        Path(folder, "model.safetensors.index.json").write_text(index)
    Path(folder, "config.json").write_text(json.dumps(TINY | settings))
    return str(folder)


def results(name, prompts, stride):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    logits, greedy, losses = [], [], []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        both = model.generate(
            ids, attention_mask=ids * 0 + 1, max_new_tokens=NEW_TOKENS, do_sample=False
        )
        output = model(both, labels=torch.cat([ids * 0 - 100, both[:, len(prompt) :]], 1))
        logits.append([round(x, 5) for x in output.logits[0, len(prompt) - 1, ::stride].tolist()])
        greedy.append(both[0, len(prompt) :].tolist())
        losses.append(output.loss.item() * NEW_TOKENS)
    return {"prompts": prompts, "logits": logits, "greedy": greedy, "losses": losses}


if __name__ == "__main__":
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    stored = {"transformers": transformers.__version__, "real": results(MODEL, prompts, STRIDE)}
    with tempfile.TemporaryDirectory() as folder:
        stored["tiny"] = results(write_tiny(folder), TINY_PROMPTS, 1)
    for variant, arguments in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            stored[variant] = results(write_tiny(folder, **arguments), TINY_PROMPTS[2:3], 1)
    STORED.write_text(json.dumps(stored, separators=(",", ":")) + "\n")
