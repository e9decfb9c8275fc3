"""The whole of all-MiniLM-L6-v2, from token ids to embeddings, on docstrings."""

import functools

import numpy as np
import torch

import jaxseq as js
from benchmarks.workload import DEVICE, Case, tensor, workload
from examples import semantic_search

ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
# Each with its batch size.
PEERS = [("torch", 32), ("torch", 8), ("ONNX Runtime", 8), ("ONNX Runtime", 4), ("ONNX Runtime", 1)]


def in_sorted_batches(encode, texts, size):
    """As sentence-transformers does it: sorted by length, and each batch padded to its longest."""
    order, parts = np.argsort([-len(ids) for ids in texts], kind="stable"), []
    for start in range(0, len(texts), size):
        chosen = [texts[i] for i in order[start : start + size]]
        mask = np.arange(len(chosen[0])) < np.array([[len(ids)] for ids in chosen])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(chosen)
        parts.append(np.einsum("bt,btd->bd", np.float32(mask), encode(ids, np.int64(mask))))
    pooled = np.concatenate(parts)[order.argsort()]
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def encoders():
    # Imported here, as they take seconds and only this workload needs them.
    import huggingface_hub
    import onnxruntime
    import transformers

    module = transformers.AutoModel.from_pretrained(semantic_search.MODEL).to(DEVICE).eval()
    session = onnxruntime.InferenceSession(huggingface_hub.hf_hub_download(*ONNX))

    @torch.inference_mode()
    def in_torch(ids, mask):
        return module(tensor(ids), tensor(mask)).last_hidden_state.cpu().numpy()

    def in_onnx(ids, mask):
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        return session.run(None, inputs)[0]

    return {"torch": in_torch, "ONNX Runtime": in_onnx}


@workload("MiniLM, 256 texts", must=1.1, shapes=())
def whole_model():
    model, theirs = semantic_search.load(), encoders()
    everything = list(semantic_search.docstrings().values())
    chosen = np.random.default_rng(0).choice(len(everything), 256, replace=False)
    texts = model.tokenize([everything[i] for i in chosen])
    first = next(js.batches(({"ids": ids} for ids in texts), **semantic_search.SIZES))
    dense = sum(x.size for name, x in model.weights.items() if name.startswith("encoder"))
    return Case(
        (model.weights, first.data["ids"]),
        functools.partial(semantic_search.bert, config=model.config),
        None,
        {
            f"{name}, sorted in {size}s": functools.partial(
                in_sorted_batches, theirs[name], texts, size
            )
            for name, size in PEERS
        },
        flops=2 * dense * sum(map(len, texts)),
        whole=lambda: model.embed(texts),
    )
