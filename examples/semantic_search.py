"""Finds what in Python's standard library answers a question, with a transformer that never pads.

The model is all-MiniLM-L6-v2, a BERT by the sentence-transformers project (Apache 2.0).
"""

import argparse
import ast
import dataclasses
import json
import math
import sys
import sysconfig
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

import jaxseq as js

sys.path.insert(0, str(Path(__file__).parent.parent))  # So that it runs as a script, from anywhere.
from examples.pretrained import Layers, locate, read_settings, read_weights, require

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# Every batch has this shape, so the model compiles once.
SIZES = {"capacity": {"ids": 2048}, "num_sequences": 80}
# The modes of sentence-transformers, in its old and new spellings, as those of `js.pool`.
POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
BLOCK = [
    *(f"attention.self.{part}" for part in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
]


@jax.jit(static_argnames=["layers", "heads", "epsilon", "pooling"])
def bert(weights, ids, *, layers, heads, epsilon, pooling):
    """A unit vector for each sequence of token ids."""
    model = Layers(weights, epsilon)
    x = weights["embeddings.word_embeddings.weight"][ids.values]
    x += weights["embeddings.position_embeddings.weight"][ids.positions]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = model.norm("embeddings.LayerNorm", x)
    for i in range(layers):
        x = model.encoder(f"encoder.layer.{i}", BLOCK, x, ids, heads)
    pooled = js.pool(ids.with_values(x), pooling)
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


def read_pooling(name):
    """Without a list of modules, sentence-transformers takes the mean."""
    (modules,) = read_settings(name, ["modules.json"])
    if not modules:
        return "mean"
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    plain = ["Transformer", "Pooling"]
    require(name, {"modules": kinds}, modules=[plain, [*plain, "Normalize"]])
    (path,) = locate(name, [f"{modules[1]['path']}/config.json"])
    config = json.loads(path.read_bytes())
    flagged = [key for key, is_set in config.items() if key.startswith("pooling_mode_") and is_set]
    mode = config.get("pooling_mode") or " and ".join(flagged).replace("pooling_mode_", "")
    require(name, {"pooling_mode": mode}, pooling_mode=list(POOLING))
    return POOLING[mode]


def load(name=MODEL):
    paths = locate(name, FILES)
    config, tokenizer = json.loads(paths[0].read_bytes()), Tokenizer.from_file(str(paths[2]))
    of_tokenizer, of_module, of_model = read_settings(
        name,
        ["tokenizer_config.json", "sentence_bert_config.json", "config_sentence_transformers.json"],
    )
    require(name, config, model_type=["bert"], hidden_act=["gelu"], is_decoder=[False])
    require(name, config, position_embedding_type=["absolute"])
    require(name, of_tokenizer, truncation_side=["right"])
    require(name, of_module, do_lower_case=[False])
    require(name, of_model, default_prompt_name=[None], truncate_dim=[None])
    require(name, of_model, similarity_fn_name=["cosine", None])

    # Longer texts are cut, where sentence-transformers cuts them.
    limit = of_module.get("max_seq_length") or of_tokenizer.get("model_max_length", math.inf)
    tokenizer.enable_truncation(min(limit, config["max_position_embeddings"]))
    tokenizer.no_padding()
    shape = {
        "layers": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "epsilon": config["layer_norm_eps"],
        "pooling": read_pooling(name),
    }
    return Model(tokenizer, read_weights(paths[1]), shape)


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
