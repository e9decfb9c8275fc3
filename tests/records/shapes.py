"""Abstract arguments of realistic sizes, for the large cases."""

import jax

from workloads import WORKLOADS, array, batch


def ints(*shape):
    return array(*shape, dtype="int32")


def half(tree):
    return jax.tree.map(lambda x: x.update(dtype="bfloat16") if x.dtype == "float32" else x, tree)


def args_of(name):
    return WORKLOADS[name].args(*WORKLOADS[name].large)


WIDE, NARROW, SCALARS = (args_of(name)[0] for name in ("sum", "reverse", "softmax"))
(TABLE, IDS), (LOGITS,), (_, TEXT) = map(args_of, ("embedding_bag", "top_k, dense", "gru, wide"))
B, N = len(WIDE), WIDE.capacity
FLAGS, ROWS = batch(B, 4 * N, dtype="bool"), array(N, 64)
