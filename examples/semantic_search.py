"""Finds what in Python's standard library answers a question, with a transformer that never pads.

The model is all-MiniLM-L6-v2, a BERT by the sentence-transformers project (Apache 2.0).
"""

import argparse
import ast
import dataclasses
import json
import sys
import sysconfig
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer
from tqdm import tqdm

import jaxseq as js

sys.path.insert(0, str(Path(__file__).parent.parent))  # So that it runs as a script, from anywhere.
from examples.pretrained import Layers, locate

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
MAX_TOKENS = 256  # Longer texts are cut, as sentence-transformers does for this model.
# Every batch has this shape, so the model compiles once.
SIZES = {"capacity": {"ids": 2048}, "num_sequences": 80}
BLOCK = [
    *(f"attention.self.{part}" for part in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
]


@jax.jit(static_argnames=["layers", "heads"])
def bert(weights, ids, *, layers, heads):
    """A unit vector for each sequence of token ids."""
    model = Layers(weights, epsilon=1e-12)
    x = weights["embeddings.word_embeddings.weight"][ids.values]
    x += weights["embeddings.position_embeddings.weight"][ids.positions]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = model.norm("embeddings.LayerNorm", x)
    for i in range(layers):
        x = model.encoder(f"encoder.layer.{i}", BLOCK, x, ids, heads)
    pooled = js.mean(ids.with_values(x))
    return pooled / jnp.maximum(jnp.linalg.norm(pooled, axis=1, keepdims=True), 1e-12)


@dataclasses.dataclass
class Model:
    tokenizer: Tokenizer
    weights: dict
    shape: dict

    def tokenize(self, texts):
        return [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]

    def embed(self, token_ids):
        """`[texts, features]`, for an iterable of lists of ids."""
        batches = js.batches(({"ids": ids} for ids in token_ids), **SIZES)
        parts = (
            np.asarray(bert(self.weights, data["ids"], **self.shape))[mask]
            for data, mask in batches
        )
        return np.concatenate(list(parts))


def load(name=MODEL):
    paths = locate(name, FILES)
    config, tokenizer = json.loads(paths[0].read_bytes()), Tokenizer.from_file(str(paths[2]))
    if (kind := config.get("model_type")) != "bert":
        raise SystemExit(f"{name} is a model of type {kind}, but this example runs only bert.")
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    weights = jax.device_put(safetensors.numpy.load_file(paths[1]))
    shape = {"layers": config["num_hidden_layers"], "heads": config["num_attention_heads"]}
    return Model(tokenizer, weights, shape)


def docstrings():
    """By name, those of the standard library's public functions and classes that are in Python."""
    root, found = Path(sysconfig.get_path("stdlib")), {}
    for top in sorted(sys.stdlib_module_names - {"idlelib", "lib2to3", "turtledemo", "test"}):
        for path in sorted([*root.glob(f"{top}.py"), *root.glob(f"{top}/*.py")]):
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            for node in ast.parse(path.read_bytes()).body:
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    found[f"{module.removesuffix('.__init__')}.{node.name}"] = ast.get_docstring(
                        node
                    )
    return {name: text for name, text in found.items() if text and "._" not in f".{name}"}


def search(model, documents, query, k=5):
    """The names of the `k` documents nearest to the query, with their cosines."""
    ids = model.tokenize(list(documents.values()))
    vectors = model.embed(tqdm(ids, desc="embedding", unit="text"))
    scores, best = js.top_k(vectors @ model.embed(model.tokenize([query]))[0], min(k, len(ids)))
    return [
        (list(documents)[i], score) for i, score in zip(best.tolist(), scores.tolist(), strict=True)
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="*", help="by default, how to delete a folder")
    parser.add_argument("--model", default=MODEL, metavar="NAME_OR_FOLDER", help="%(default)s")
    options = parser.parse_args(arguments)
    query = " ".join(options.query).strip() or "delete a folder with everything in it"
    model, documents = load(options.model), docstrings()
    results = search(model, documents, query)
    print(f"{query}:")
    for name, score in results:
        print(f"  {score:.2f}  {name}: {textwrap.shorten(documents[name], 70)}")


if __name__ == "__main__":
    main()
