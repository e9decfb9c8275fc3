"""Stores what the other libraries give for the rows of docs/migration.md.

Needs awkward, torch_geometric, torch_scatter and torchrec:
python -m tests.reference.write_migration
"""

import json
from importlib.metadata import version

import awkward as ak
import numpy as np
import torch
import torch_geometric
import torch_scatter
import torchrec

from tests.reference import migration


def main():
    ours = migration.names()
    r, ids, scores = (ours[name] for name in ("r", "ids", "scores"))
    src, s, x = (torch.tensor(np.array(y)) for y in (r.values, scores.values, ours["x"]))
    index, ptr, batch = (torch.tensor(y.tolist()) for y in (ids.values, r.offsets, r.segment_ids))
    table = {"name": "t", "embedding_dim": 4, "num_embeddings": 3, "feature_names": ["f"]}
    table["init_fn"] = lambda weight: weight.data.copy_(x)
    in_awkward = {"ak": ak, "a": ak.Array(ids.tolist()), "s": ak.Array(scores.tolist())}
    in_torch = {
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
    peers = "awkward", "torch_geometric", "torch_scatter", "torchrec"
    results = {"versions": {name: version(name) for name in peers}}
    for section in migration.COMPARED:
        for code, _ in migration.rows(section):
            names = in_awkward if section == "Awkward" else in_torch
            results[code] = migration.as_lists(eval(code, names))
    lines = [f"{json.dumps(code)}: {json.dumps(x)}" for code, x in results.items()]
    migration.STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
