"""Abstract arguments of realistic sizes, for the large cases."""

import jax

import jaxseq as js


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def ints(*shape):
    return array(*shape, dtype="int32")


def batch(count, *shape, dtype="float32"):
    return js.Ragged.unchecked(array(*shape, dtype=dtype), ints(count + 1))


def half(tree):
    return jax.tree.map(lambda x: x.update(dtype="bfloat16") if x.dtype == "float32" else x, tree)


def params_of(cls):
    return jax.eval_shape(lambda: cls.init(jax.random.key(0), 128, 256))


B, N = 4096, 2**18
WIDE, NARROW, SCALARS = batch(B, N, 128), batch(B, N, 16), batch(B, 4 * N)
FLAGS, IDS = batch(B, 4 * N, dtype="bool"), batch(B, N, dtype="int32")
TABLE, ROWS, LOGITS = array(100_000, 64), array(N, 64), array(64, 50_000)
TEXT = batch(256, 16384, 128)
