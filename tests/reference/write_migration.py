"""Stores what the other libraries give for the rows of docs/migration.md.

It needs the libraries of the sections that it is given, by default all:
python -m tests.reference.write_migration pandas polars
"""

import json
import sys
from importlib.metadata import version

import jax.numpy as jnp
import numpy as np

from tests.reference import migration


def in_awkward(ids, scores, **_):
    import awkward as ak

    return {"ak": ak, "a": ak.Array(ids.tolist()), "s": ak.Array(scores.tolist())}


def in_pandas(scores, **_):
    import pandas as pd

    frame = pd.DataFrame({"key": np.array(scores.segment_ids), "score": np.array(scores.values)})
    return {"g": frame.groupby("key")["score"]}


def in_polars(scores, **_):
    import polars as pl

    return {"pl": pl, "s": pl.Series(scores.tolist())}


def in_jraph(r, senders, receivers, **_):
    import jraph

    graphs = [
        jraph.GraphsTuple(nodes, None, to, source, None, *[jnp.array([len(nodes)])] * 2)
        for nodes, source, to in zip(r, senders, receivers, strict=True)
    ]
    return {"jnp": jnp, "jraph": jraph, "G": jraph.batch(graphs)}


def in_torch(r, ids, scores, x, **_):
    import torch
    import torch_geometric
    import torch_scatter
    import torchrec

    src, s, x = (torch.tensor(np.array(y)) for y in (r.values, scores.values, x))
    index, ptr, batch = (torch.tensor(y.tolist()) for y in (ids.values, r.offsets, r.segment_ids))
    table = {"name": "t", "embedding_dim": 4, "num_embeddings": 3, "feature_names": ["f"]}
    table["init_fn"] = lambda weight: weight.data.copy_(x)
    return {
        **vars(torch_geometric.nn),
        **vars(torch_geometric.utils),
        **vars(torch_scatter),
        **vars(torchrec),
        **{"src": src, "s": s, "index": index, "ptr": ptr, "batch": batch},
        "softmax": torch_geometric.utils.softmax,
        "jt": torchrec.JaggedTensor(index, offsets=ptr),
        "kjt": torchrec.KeyedJaggedTensor(["f"], index, s, offsets=ptr),
        "bags": [torchrec.EmbeddingBagConfig(**table)],
        "tables": [torchrec.EmbeddingConfig(**table)],
    }


# The names that a section's rows use, and the packages behind them.
SECTIONS = {
    "Awkward": (in_awkward, ["awkward"]),
    "pandas": (in_pandas, ["pandas"]),
    "polars": (in_polars, ["polars"]),
    "jraph": (in_jraph, ["jraph"]),
    "PyTorch Geometric and torch_scatter": (in_torch, ["torch_geometric", "torch_scatter"]),
    "TorchRec": (in_torch, ["torchrec"]),
}


def main(sections):
    results = json.loads(migration.STORED.read_bytes())
    for section in sections:
        make_names, packages = SECTIONS[section]
        names = make_names(**migration.names())
        results["versions"] |= {name: version(name) for name in packages}
        for code, _ in migration.rows(section):
            results[code] = migration.as_lists(eval(code, names))
    lines = [f"{json.dumps(code)}: {json.dumps(x)}" for code, x in results.items()]
    migration.STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:] or migration.COMPARED)
