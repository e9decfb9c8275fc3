"""Outputs, offsets and gradients of Paddle, torch, Keras, Flax and onnxruntime."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js

CASES = [
    case
    for path in sorted(Path(__file__).with_name("golden").glob("*.json"))
    for case in json.loads(path.read_text())["cases"]
]
ACTIVATIONS = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "hard_sigmoid": jax.nn.hard_sigmoid,
}


def array(entry):
    return np.array(entry["data"], dtype=object).astype(entry["dtype"]).reshape(entry["shape"])


def load(entry):
    result = jnp.asarray(array(entry))
    for offsets in reversed(entry.get("offsets", [])):
        result = js.Ragged(result, offsets)
    return result


def flat(x):
    return x.flat_values if isinstance(x, js.Ragged) else x


def column(r):
    return r.with_flat_values(r.flat_values[:, 0])


# Each function below is named after the peer's op, and takes its inputs and params.


def sequence_pool(x, pool_type, pad_value):
    result = {"out": js.pool(x, pool_type, empty=pad_value)}
    if pool_type == "max":  # Paddle counts from the start of the buffer.
        position = flat(js.argmax(x))
        result["max_index"] = jnp.where(
            position < 0, -1, position + x.levels[-1][:-1].reshape(-1, *[1] * (position.ndim - 1))
        )
    return result


def sequence_first_step(x):
    return js.first(x)


def sequence_last_step(x):
    return js.last(x)


def sequence_softmax(x):
    return js.softmax(x)


def sequence_expand(x, y, ref_level, sizes):
    counts = jnp.diff(y.levels[ref_level])
    if isinstance(x, js.Ragged):
        return js.repeat(x, counts, **sizes)
    return js.broadcast(x, js.from_lengths(jnp.zeros(sizes["capacity"]), counts)).values


def sequence_expand_as(x, y):
    return js.broadcast(x, y)


def sequence_reverse(x):
    return js.reverse(x)


def sequence_concat(**xs):
    return js.concatenate([xs[name] for name in sorted(xs)], axis=1)


def sequence_slice(x, offset, length):
    return js.slice(x, offset[:, 0], length=length[:, 0])


def sequence_pad(x, pad_value, maxlen, width):
    return {"out": js.to_padded(x, maxlen or width, fill=pad_value), "length": x.lengths}


def sequence_unpad(x, length):
    return js.from_padded(x if x.ndim > 2 else x[..., None], length)


def sequence_reshape(x, new_dim):
    return js.reshape(x, new_dim)


def sequence_scatter(x, ids, updates):
    return js.scatter_add(x, column(ids), column(updates))


def sequence_enumerate(x, win_size, pad_value):
    return js.windows(column(x), win_size, fill=pad_value)


def sequence_erase(x, tokens):
    return js.filter(x, column(x).map(lambda ids: ~jnp.isin(ids, jnp.array(tokens, int))))


def sequence_mask(lengths, maxlen, width):
    return js.sequence_mask(lengths, maxlen or width)


def sequence_conv(x, filter, filter_size, padding_start):
    return js.conv1d(x, filter.reshape(filter_size, -1, filter.shape[1]), start=padding_start)


def embedding_bag(weight, ids, mode, padding_idx, per_sample_weights=None):
    weights = None if per_sample_weights is None else ids.with_values(per_sample_weights)
    return js.embedding_bag(weight, ids, mode=mode, weights=weights, padding_idx=padding_idx)


def scaled_dot_product_attention(q, k, v, slopes=None, **options):
    def alibi(score, head, i, j):
        return score - slopes[head] * abs(i - j)

    return js.attention(q, k, v, score_mod=None if slopes is None else alibi, **options)


def import_torch(entries):
    return js.rnn_from_torch(
        {k: v for k, v in entries.items() if k.startswith(("weight_", "bias_"))}
    )


def torch_gru(x, h0=None, **entries):
    h, out = js.rnn(import_torch(entries), x, state=h0)
    return {"out": out, "h_n": h}


def torch_lstm(x, h0=None, c0=None, **entries):
    (h, c), out = js.rnn(import_torch(entries), x, state=None if h0 is None else (h0, c0))
    return {"out": out, "h_n": h, "c_n": c}


def keras_gru(x, kernel, recurrent_kernel, bias=None, h0=None, **options):
    params = js.GRUParams.from_keras(
        kernel,
        recurrent_kernel,
        bias,
        reset_after=options["reset_after"],
        activation=ACTIVATIONS[options["activation"]],
        gate_activation=ACTIVATIONS[options["recurrent_activation"]],
    )
    h, out = js.gru(params, x, state=h0, reverse=options["go_backwards"])
    return {"out": out, "h_n": h}


def onnx_hard_sigmoid(x):
    return jnp.clip(0.2 * x + 0.5, 0, 1)


def onnx_gru(
    X, W, R, sequence_lens, direction, linear_before_reset, B=None, initial_h=None, **options
):
    x = js.from_padded(X.swapaxes(0, 1), sequence_lens)
    gate = onnx_hard_sigmoid if "activations" in options else jax.nn.sigmoid
    outputs, finals = [], []
    for i in range(len(W)):
        params = js.GRUParams.from_onnx(
            W,
            R,
            B,
            direction_index=i,
            linear_before_reset=linear_before_reset,
            gate_activation=gate,
        )
        state = None if initial_h is None else initial_h[i]
        h, out = js.gru(params, x, state=state, reverse=direction == "reverse" or i == 1)
        outputs.append(js.to_padded(out, len(X)).swapaxes(0, 1))
        # Zero, as in onnxruntime, only if an empty sequence returned its initial state.
        finals.append(h if state is None else h - jnp.where(sequence_lens[:, None] == 0, state, 0))
    return {"Y": jnp.stack(outputs, 1), "Y_h": jnp.stack(finals)}


def foreign_lstm(x, source, direction=0, **weights):
    if source == "flax":
        layers = {}
        for path, weight in weights.items():
            layer, name = path.split("/")
            layers.setdefault(layer, {})[name] = weight
        params = js.LSTMParams.from_flax(layers)
    elif source == "onnx":
        params = js.LSTMParams.from_onnx(**weights, direction_index=direction)
    else:
        params = js.LSTMParams.from_keras(**weights)
    (_, cell), out = js.lstm(params, x, reverse=direction == 1)
    return {"out": out, "c_n": cell}


def ctc_loss(logits, labels, **options):
    return js.ctc_loss(logits, labels, max_labels=6, **options)


def static_sizes(case):
    """What Paddle reads off the data, and traced code has to be told."""
    out = case["outputs"].get("out")
    if case["op"] == "sequence_expand":
        count = len(out["offsets"][0]) - 1 if "offsets" in out else None
        return {"sizes": {"capacity": out["shape"][0], "num_sequences": count}}
    return {"width": out["shape"][1]} if case["op"] in ("sequence_pad", "sequence_mask") else {}


def run(case, free, inputs):
    """The loss that the peer differentiated, and the outputs. `free` replaces inputs' values."""
    inputs = dict(inputs)
    for name, x in free.items():
        ragged = isinstance(inputs[name], js.Ragged)
        inputs[name] = inputs[name].with_flat_values(x) if ragged else x
    outputs = globals()[case["op"]](**inputs, **case["params"], **static_sizes(case))
    outputs = outputs if isinstance(outputs, dict) else {"out": outputs}
    cotangents = {name: array(entry) for name, entry in case.get("cotangents", {}).items()}
    terms = [(flat(outputs[name])[: len(g)] * g).sum() for name, g in cotangents.items()]
    return sum(terms, 0.0), outputs


def kind(case):
    return case["op"], any(entry["dtype"] == "float64" for entry in case["inputs"].values())


@functools.cache
def results(op, x64):
    """Each case's gradients and outputs, from one program: XLA compiles equal kernels only once."""
    cases = {case["id"]: case for case in CASES if kind(case) == (op, x64)}

    def one(case, inputs):
        free = {name: flat(inputs[name]) for name in case.get("grads", {})}
        return jax.grad(functools.partial(run, case), has_aux=True)(free, inputs)

    with jax.enable_x64(x64):
        inputs = {
            key: {name: load(entry) for name, entry in case["inputs"].items()}
            for key, case in cases.items()
        }
        return jax.jit(lambda inputs: {key: one(cases[key], inputs[key]) for key in cases})(inputs)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_matches_the_peer(case):
    def compare(got, entry):
        wanted = array(entry)
        assert got.shape == wanted.shape
        if wanted.dtype.kind == "f":
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got, wanted, rtol=case["rtol"], atol=case["atol"])
        else:
            np.testing.assert_array_equal(got, wanted)

    grads, outputs = results(*kind(case))[case["id"]]
    for name, entry in case["outputs"].items():
        got = np.asarray(flat(outputs[name]))
        if isinstance(outputs[name], js.Ragged):
            assert [level.tolist() for level in outputs[name].levels] == entry["offsets"]
            got, tail = np.split(got, [entry["offsets"][-1][-1]])
            assert not tail.any()
        else:
            assert "offsets" not in entry
        compare(got, entry)
    for name, entry in case.get("grads", {}).items():
        compare(grads[name], entry)
