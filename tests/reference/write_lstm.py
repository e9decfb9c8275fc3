"""Writes `golden/foreign_lstm.json`. Needs keras (on any backend), onnx, onnxruntime and flax."""

import json
from pathlib import Path

import flax
import jax
import keras
import numpy as np
import onnxruntime
from flax import linen, nnx
from onnx import TensorProto, helper

LENGTHS, INPUTS, HIDDEN = [3, 1, 5], 3, 2
OFFSETS = np.cumsum([0, *LENGTHS]).tolist()
rng = np.random.default_rng(0)


def draw(*shape):
    return rng.normal(0, 0.6, shape).round(3).astype(np.float32)


def entry(x, ragged=False):
    stored = {"dtype": "float32", "shape": list(x.shape), "data": np.float64(x).round(7).tolist()}
    return {**stored, "offsets": [OFFSETS]} if ragged else stored


def case(name, peer, weights, run, **params):
    """`run(sequence)` gives the outputs and the final cell state."""
    x = draw(sum(LENGTHS), INPUTS)
    outputs, cells = zip(*map(run, np.split(x, OFFSETS[1:-1])), strict=True)
    return {
        "id": f"foreign_lstm/{name}",
        "op": "foreign_lstm",
        "peer": peer.__name__,
        "peer_version": peer.__version__,
        "params": {"source": name.split("_")[0], **params},
        "inputs": {"x": entry(x, True), **{key: entry(w) for key, w in weights.items()}},
        "outputs": {"out": entry(np.concatenate(outputs), True), "c_n": entry(np.stack(cells))},
        "rtol": 1e-5,
        "atol": 1e-5,
    }


def of_keras(use_bias):
    layer = keras.layers.LSTM(HIDDEN, use_bias=use_bias, return_sequences=True, return_state=True)
    layer.build((None, None, INPUTS))
    weights = {w.name: draw(*w.shape) for w in layer.weights}
    layer.set_weights(list(weights.values()))

    def run(seq):
        out, _, cell = layer(seq[None])
        return np.asarray(out)[0], np.asarray(cell)[0]

    return case("keras" + "_no_bias" * (not use_bias), keras, weights, run)


def of_onnx(direction, use_bias):
    weights = {"W": draw(2, 4 * HIDDEN, INPUTS), "R": draw(2, 4 * HIDDEN, HIDDEN)}
    weights |= {"B": draw(2, 8 * HIDDEN)} if use_bias else {}
    inputs, outputs = ["X", *weights], ["Y", "Y_h", "Y_c"]
    node = helper.make_node("LSTM", inputs, outputs, hidden_size=HIDDEN, direction="bidirectional")
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (inputs, outputs)
    )
    graph, opset = helper.make_graph([node], "lstm", *ends), helper.make_opsetid("", 14)
    model = helper.make_model(graph, opset_imports=[opset], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(seq):
        out, _, cell = session.run(None, {"X": seq[:, None], **weights})
        return out[:, direction, 0], cell[direction, 0]

    return case(f"onnx_direction_{direction}", onnxruntime, weights, run, direction=direction)


def of_flax(library, kind):
    zeros = (np.zeros(HIDDEN, np.float32),) * 2

    def redrawn(tree):
        return jax.tree.map(lambda w: draw(*w.shape), tree)

    if library is linen:
        cell = getattr(linen, kind)(HIDDEN)
        params = redrawn(cell.init(jax.random.key(0), zeros, np.zeros(INPUTS))["params"])
        step = cell.bind({"params": params})
    else:
        step = getattr(nnx, kind)(INPUTS, HIDDEN, rngs=nnx.Rngs(0))
        nnx.update(step, redrawn(nnx.state(step, nnx.Param)))
        params = nnx.to_pure_dict(nnx.state(step, nnx.Param))

    def run(seq):
        carry, outputs = zeros, []
        for x in seq:
            carry, out = step(carry, x)
            outputs.append(out)
        return np.stack(outputs), carry[0]

    weights = flax.traverse_util.flatten_dict(params, sep="/")
    return case(f"flax_{library.__name__[5:]}_{kind}", flax, weights, run)


if __name__ == "__main__":
    cases = [of_keras(True), of_keras(False), of_onnx(0, False), of_onnx(1, True)]
    cases += [of_flax(x, kind) for x in (linen, nnx) for kind in ("LSTMCell", "OptimizedLSTMCell")]
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    path = Path(__file__).with_name("golden") / "foreign_lstm.json"
    path.write_text(f'{{"format":1,"family":"foreign_lstm","cases":[\n{lines}\n]}}\n')
