"""Stores the results of torch's attention and of transformers' MiniLM.

Needs the extra `benchmarks`: python -m tests.reference.write_transformers
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import ctc_loss, normalize, scaled_dot_product_attention

from examples.semantic_search import MODEL

MAX_TOKENS = 256  # Where sentence-transformers cuts a text for this model.

HERE, RNG = Path(__file__).parent, np.random.default_rng(0)
TEXTS = [
    "Recursively delete a directory tree.",
    "",
    "Ünïcödé, UPPER case and 漢字 go through the tokenizer.",
    "sort",
    "Return the index where to insert item x in list a, assuming a is sorted. " * 4,
    "A text that is far too long is cut to the longest that the model takes. " * 30,
]


def entry(x, lengths=None):
    data = np.char.mod("%.7g", x.detach().numpy()).astype(float).tolist()
    cuts = {} if lengths is None else {"offsets": [[0, *np.cumsum(lengths).tolist()]]}
    return {"dtype": "float32", "shape": list(x.shape), "data": data, **cuts}


def draw(*shape):
    return torch.tensor(RNG.standard_normal(shape).round(2), dtype=torch.float32).requires_grad_()


def one_sequence(q, k, v, slopes, causal, window, scale):
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    mask = None
    if causal:  # torch's own `is_causal` lines up the starts instead.
        mask = causal_lower_right(len(q), len(k))
    if window:
        mask = (ahead >= -window[0]) & (ahead <= window[1])
    if slopes is not None:
        mask = -slopes[:, None, None] * ahead.abs()
    heads = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def case(name, queries, keys, groups=2, alibi=False, causal=False, window=None, scale=None):
    params = {"causal": causal, "window": window, "scale": scale}
    inputs = {"q": draw(sum(queries), 2, 3), "k": draw(sum(keys), groups, 3)}
    inputs |= {"v": draw(sum(keys), groups, 2)} | ({"slopes": draw(2)} if alibi else {})
    lengths = {"q": queries, "k": keys, "v": keys}
    pieces = zip(*(inputs[x].split(lengths[x]) for x in "qkv"), strict=True)
    out = torch.cat([one_sequence(*qkv, inputs.get("slopes"), **params) for qkv in pieces])
    cotangent = draw(*out.shape)
    grads = torch.autograd.grad(out, list(inputs.values()), cotangent)
    return {
        "id": f"attention/{name}",
        "op": "scaled_dot_product_attention",
        "peer": "torch",
        "peer_version": torch.__version__,
        "params": params,
        "inputs": {x: entry(inputs[x], lengths.get(x)) for x in inputs},
        "outputs": {"out": entry(out, queries)},
        "rtol": 1e-5,
        "atol": 1e-5,
        "cotangents": {"out": entry(cotangent)},
        "grads": dict(zip(inputs, map(entry, grads), strict=True)),
    }


def ctc_case(name, frames, labels, blank=0, zero_infinity=False):
    logits, counts = draw(sum(frames), 4), list(map(len, labels))
    flat, params = (
        [x for seq in labels for x in seq],
        {"blank": blank, "zero_infinity": zero_infinity},
    )
    logs = torch.nn.utils.rnn.pad_sequence(logits.log_softmax(1).split(frames))
    out = ctc_loss(logs, torch.tensor(flat), frames, counts, reduction="none", **params)
    cotangent, cuts = draw(len(frames)), [[0, *np.cumsum(counts).tolist()]]
    ids = {"dtype": "int32", "shape": [len(flat)], "data": flat, "offsets": cuts}
    return {
        "id": f"ctc/{name}",
        "op": "ctc_loss",
        "peer": "torch",
        "peer_version": torch.__version__,
        "params": params,
        "inputs": {"logits": entry(logits, frames), "labels": ids},
        "outputs": {"out": entry(out)},
        "rtol": 2e-5,
        "atol": 2e-5,
        "cotangents": {"out": entry(cotangent)},
        "grads": {"logits": entry(torch.autograd.grad(out, logits, cotangent)[0])},
    }


def embeddings():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer(
        TEXTS, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
    )
    hidden = transformers.AutoModel.from_pretrained(MODEL).eval()(**inputs).last_hidden_state
    vectors = normalize((hidden * inputs["attention_mask"][..., None]).sum(1))
    version = {"peer": "transformers", "peer_version": transformers.__version__, "model": MODEL}
    return {**version, "texts": TEXTS, "embeddings": entry(vectors)["data"]}


def write(path, content):
    (HERE / path).write_text(json.dumps(content, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    cases = [
        case("self", [5, 1, 70], [5, 1, 70]),
        case("cross, shared keys", [3, 6], [9, 2], groups=1, scale=0.9),
        case("causal, more keys", [1, 4, 5], [7, 9, 5], causal=True),
        case("window, fewer keys", [9, 4], [3, 8], window=[2, 1]),
        case("alibi", [6, 2], [6, 5], alibi=True),
    ]
    write("golden/torch_attention.json", {"format": 1, "family": "torch_attention", "cases": cases})
    cases = [
        ctc_case(
            "repeats and no labels", [30, 1, 5, 0, 4], [[1, 1, 2, 3, 3, 1], [2], [3] * 3, [], []]
        ),
        ctc_case("last blank", [9, 12], [[0, 1, 0], [2, 2]], blank=3),
        ctc_case("too few frames", [2, 6, 1], [[1, 1], [1, 2], [1, 2]], zero_infinity=True),
    ]
    write("golden/torch_ctc.json", {"format": 1, "family": "torch_ctc", "cases": cases})
    write("minilm.json", embeddings())
