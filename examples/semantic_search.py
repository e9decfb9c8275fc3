"""Finds what in Python's standard library answers a question, with a transformer that never pads.

The model is all-MiniLM-L6-v2, a BERT by the sentence-transformers project (Apache 2.0).
"""

import argparse
import ast
import dataclasses
import sys
import sysconfig
import textwrap
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxseq as js

sys.path.insert(0, str(Path(__file__).parent.parent))  # So that it runs as a script, from anywhere.
from examples import pretrained
from examples.pretrained import Layers, read_json, require

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Every batch has this shape, so the model compiles once.
SIZES = {"capacity": {"ids": 2048}, "num_sequences": 80}
# The modes of sentence-transformers, in its old and new spellings, as those of `js.pool`.
POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
BLOCK = [
    *(f"attention.self.{part}" for part in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
]


@jax.jit(static_argnames="config")
def bert(weights, ids, config):
    """A unit vector for each sequence of token ids."""
    model = Layers(weights, config.layer_norm_eps)
    x = weights["embeddings.word_embeddings.weight"][ids.values]
    x += weights["embeddings.position_embeddings.weight"][ids.positions]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = model.norm("embeddings.LayerNorm", x)
    for i in range(config.num_hidden_layers):
        x = model.encoder(f"encoder.layer.{i}", BLOCK, x, ids, config.num_attention_heads)
    pooled = js.pool(ids.with_values(x), config.pooling)
    return pooled / jnp.maximum(jnp.linalg.norm(pooled, axis=1, keepdims=True), 1e-12)


@dataclasses.dataclass
class Model:
    tokenizer: Callable
    weights: dict
    config: pretrained.Config

    def tokenize(self, texts):
        return self.tokenizer(texts, truncation=True).input_ids

    def embed(self, token_ids):
        """`[texts, features]`, for an iterable of lists of ids."""
        batches = js.batches(({"ids": ids} for ids in token_ids), **SIZES)
        parts = (
            np.asarray(bert(self.weights, data["ids"], self.config))[mask] for data, mask in batches
        )
        return np.concatenate(list(parts))


def read_pooling(name):
    """Without a list of modules, sentence-transformers takes the mean."""
    modules = read_json(name, "modules.json")
    if not modules:
        return "mean"
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    plain = ["Transformer", "Pooling"]
    require(name, {"modules": kinds}, modules=[plain, [*plain, "Normalize"]])
    config = read_json(name, f"{modules[1]['path']}/config.json")
    flagged = [key for key, is_set in config.items() if key.startswith("pooling_mode_") and is_set]
    mode = config.get("pooling_mode") or " and ".join(flagged).replace("pooling_mode_", "")
    require(name, {"pooling_mode": mode}, pooling_mode=list(POOLING))
    return POOLING[mode]


def load(name=MODEL):
    config = pretrained.load_config(name, model_type=["bert"], hidden_act=["gelu"])
    require(name, vars(config), is_decoder=[False], position_embedding_type=["absolute"])
    # transformers does not read these, which are sentence-transformers' own.
    of_module = read_json(name, "sentence_bert_config.json")
    of_model = read_json(name, "config_sentence_transformers.json")
    require(name, of_module, do_lower_case=[False])
    require(name, of_model, default_prompt_name=[None], truncate_dim=[None])
    require(name, of_model, similarity_fn_name=["cosine", None])

    # Longer texts are cut, where sentence-transformers cuts them.
    tokenizer = pretrained.load_tokenizer(name)
    limit = of_module.get("max_seq_length") or tokenizer.model_max_length
    tokenizer.model_max_length = min(limit, config.max_position_embeddings)
    config.pooling = read_pooling(name)
    return Model(tokenizer, jax.device_put(pretrained.read_weights(name, np.float32)), config)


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
