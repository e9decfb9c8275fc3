"""Identifies nine speakers from utterances of 7 to 29 frames, with one compiled training step.

The data is Japanese Vowels (Kudo, Toyama and Shimbo; UCI Machine Learning Repository), which ships
with sktime. The test split is used once, for the figures at the end.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sktime.datasets import load_japanese_vowels
from tqdm import trange

import jaxseq as js

FEATURES, HIDDEN, SPEAKERS, EPOCHS = 12, 64, 9, 60
# Every minibatch has this shape, however many utterances of whatever lengths it holds.
SIZES = {"capacity": {"frames": 512}, "num_sequences": 40}


def load(split):
    utterances, speakers = load_japanese_vowels(split=split, return_type="df-list")
    pairs = zip(utterances, speakers, strict=True)
    return [{"frames": x.to_numpy(np.float32), "speaker": int(y) - 1} for x, y in pairs]


def init_params(key):
    return {
        "gru": js.GRUParams.init(key, FEATURES, HIDDEN),
        "kernel": jnp.zeros((2 * HIDDEN, SPEAKERS)),
        "bias": jnp.zeros(SPEAKERS),
    }


def logits(params, frames):
    _, states = js.gru(params["gru"], frames)
    pooled = jnp.concatenate([js.mean(states), js.max(states)], axis=1)
    return pooled @ params["kernel"] + params["bias"]


def train(examples, seed=0):
    """Returns a function from frames to logits, and how often the training step was traced."""
    all_frames = np.concatenate([example["frames"] for example in examples])
    mean, std = all_frames.mean(0), all_frames.std(0)
    optimizer, traces = optax.adamw(3e-3, weight_decay=0.01), 0

    def loss_fn(params, batch, key):
        frames = (batch.data["frames"] - mean) / std
        frames += frames.with_values(0.5 * jax.random.normal(key, frames.values.shape))
        targets = optax.smooth_labels(jax.nn.one_hot(batch.data["speaker"], SPEAKERS), 0.1)
        return optax.softmax_cross_entropy(logits(params, frames), targets).mean(where=batch.mask)

    @jax.jit
    def step(params, state, key, batch):
        nonlocal traces
        traces += 1
        key, noise = jax.random.split(key)
        loss, grads = jax.value_and_grad(loss_fn)(params, batch, noise)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, key, loss

    key, weights = jax.random.split(jax.random.key(seed))
    params, rng = init_params(weights), np.random.default_rng(seed)
    state = optimizer.init(params)
    for _ in (progress := trange(EPOCHS, desc="training", unit="epoch")):
        for batch in js.batches(rng.permutation(examples), **SIZES):
            params, state, key, loss = step(params, state, key, batch)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return jax.jit(lambda frames: logits(params, (frames - mean) / std)), traces


def best_guesses(model, examples, k):
    """`[examples, k]`: the likeliest speakers of each utterance."""
    batches = js.batches(examples, **SIZES)
    guesses = (
        np.asarray(js.top_k(model(data["frames"]), k).indices)[mask] for data, mask in batches
    )
    return np.concatenate(list(guesses))


def main():
    model, traces = train(load("train"))
    test = load("test")
    hits = best_guesses(model, test, k=3) == [[example["speaker"]] for example in test]
    print(f"training step traces: {traces}")
    print(f"speaker among the top 3: {hits.any(axis=1).mean():.1%}")
    print(f"test accuracy: {hits[:, 0].mean():.1%}")


if __name__ == "__main__":
    main()
