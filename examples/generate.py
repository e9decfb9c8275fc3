"""Answers prompts of different lengths together, by continuous batching on a cache in place.

Each running request has a slot in the batch, with its own part of the cache. When it ends, the next
request takes that slot. The step compiles for two sizes: a chunk of prompts, and one token a slot.
"""

import argparse
import dataclasses
import itertools
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js

sys.path.insert(0, str(Path(__file__).parent.parent))  # So that it runs as a script, from anywhere.
from examples import llama
from examples.chat import Chat, Sampling

MIN_CHUNK, MAX_CHUNK = 64, 512  # Tokens in a step that reads prompts.
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Rewrite this more politely: I sent you the report on Monday, and again on Wednesday, and you "
    "still have not read it. The meeting is tomorrow, so read it now.",
    "Name three planets.",
    "Why is the sky blue? Answer in one sentence.",
    "Say hello in French.",
]


def feed(params, config, cache, filled, tokens):
    """Appends `tokens` to each request. Returns the cache, and each request's next logits.

    The keys and the values in `cache` are `[layers * batch size * max length, heads, head size]`.
    """
    layer_size = len(cache[0]) // config.num_hidden_layers
    slot_offsets = jnp.arange(len(tokens) + 1) * (layer_size // len(tokens))
    # The cache is never sliced. Sequence 0 covers the layers before this one, and has no token.
    new_offsets, start = jnp.pad(tokens.offsets, (1, 0)), jnp.pad(filled, (1, 0))

    def attend(cache, layer, *qkv):
        q, k, v = (js.Ragged(x, new_offsets) for x in qkv)
        offsets = jnp.pad(layer * layer_size + slot_offsets, (1, 0))
        keys, values = (js.Ragged(x, offsets) for x in cache)
        keys, values = js.update_slice(keys, k, start), js.update_slice(values, v, start)
        mixed = js.attention(q, keys, values, causal=True, key_lengths=start + q.lengths)
        return (keys.values, values.values), mixed.values

    positions = js.broadcast(filled, tokens).values + tokens.positions
    hidden, cache = llama.forward(params, config, tokens.values, positions, attend, cache)
    return cache, llama.logits(params, js.last(tokens.with_values(hidden)))


def sample(key, logits, sampling):
    if sampling.temperature == 0:
        return logits.argmax()
    scores, ids = js.top_k(logits, min(sampling.top_k or len(logits), len(logits)))
    scores /= sampling.temperature
    probabilities = jax.nn.softmax(scores)
    is_kept = probabilities.cumsum() - probabilities < sampling.top_p
    return ids[jax.random.categorical(key, jnp.where(is_kept, scores, -jnp.inf))]


@jax.jit(static_argnames=["config", "sampling"], donate_argnames="cache")
def step(params, cache, filled, tokens, key, requests, *, config, sampling):
    cache, logits = feed(params, config, cache, filled, tokens)

    def draw(request, position, logits):  # The same draws, whatever else is in the batch.
        own_key = jax.random.fold_in(jax.random.fold_in(key, request), position)
        return sample(own_key, logits, sampling)

    return cache, jax.vmap(draw)(requests, filled + tokens.lengths, logits)


def empty_cache(config, batch_size, max_length):
    rows = config.num_hidden_layers * batch_size * max_length
    return tuple(jnp.zeros((rows, config.num_key_value_heads, config.head_dim)) for _ in "kv")


@dataclasses.dataclass
class Request:
    index: int = 0
    filled: int = 0
    unread: list = dataclasses.field(default_factory=list)  # Empty in a free slot.
    answer: list = dataclasses.field(default_factory=list)


def take_tokens(running, chunk):
    """As many unread tokens as a step holds, first from prompts, so that chunks are full."""
    is_decoding = sum(len(request.unread) for request in running) <= len(running)
    capacity = left = len(running) if is_decoding else max(chunk, len(running))
    parts = {}
    for slot, request in sorted(enumerate(running), key=lambda x: (bool(x[1].answer), x[1].index)):
        parts[slot], request.unread = request.unread[:left], request.unread[left:]
        left -= len(parts[slot])
    return js.from_list([parts[slot] for slot in range(len(running))], capacity=capacity)


def generate(params, config, prompts, max_tokens, sampling, stop=(), max_batch_size=8, seed=0):
    """For lists of token ids, yields the index of each and its answer, as soon as that ends."""
    max_length = max(map(len, prompts)) + max_tokens
    if max_length > config.max_position_embeddings or not all(prompts):
        raise SystemExit(
            f"A prompt needs at least 1 token, and with its answer at most max_position_embeddings"
            f"={config.max_position_embeddings}. The longest needs {max_length}."
        )
    waiting = (Request(i, unread=list(prompt)) for i, prompt in enumerate(prompts))
    running = list(itertools.islice(waiting, max_batch_size))
    chunk = min(max(sum(len(request.unread) for request in running), MIN_CHUNK), MAX_CHUNK)
    cache, key = empty_cache(config, len(running), max_length), jax.random.key(seed)
    while any(request.unread for request in running):
        filled, requests = np.int32([(request.filled, request.index) for request in running]).T
        tokens = take_tokens(running, chunk)
        cache, drawn = step(
            params, cache, filled, tokens, key, requests, config=config, sampling=sampling
        )
        counts = tokens.lengths.tolist()
        for slot, (request, token) in enumerate(zip(running, drawn.tolist(), strict=True)):
            request.filled += counts[slot]
            if not counts[slot] or request.unread:
                continue
            if token not in stop:
                request.answer.append(token)
            if token in stop or len(request.answer) == max_tokens:
                yield request.index, request.answer
                running[slot] = next(waiting, Request())
            else:
                request.unread = [token]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=llama.MODEL, help="a name or a folder: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=80, help="of an answer: %(default)s")
    parser.add_argument("--max-batch-size", type=int, default=4, help="in requests: %(default)s")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="0 is no limit")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    given = {name: x for name in Sampling._fields if (x := getattr(options, name)) is not None}
    chat = Chat(options.model, **given)
    sampling, batch_size = chat.sampling, options.max_batch_size
    if min(options.max_tokens, batch_size) < 1:
        parser.error("--max-tokens and --max-batch-size must be at least 1.")
    if not (sampling.temperature >= 0 and sampling.top_k >= 0 and 0 < sampling.top_p <= 1):
        parser.error("--temperature and --top-k cannot be negative, and --top-p lies in (0, 1].")

    model, prompts = llama.load(options.model), list(map(chat.prompt, options.prompts))
    start, count = time.perf_counter(), 0
    for request, answer in generate(
        *model, prompts, options.max_tokens, sampling, chat.stop, batch_size, options.seed
    ):
        print(f"> {options.prompts[request]}\n{chat.decode(answer)}\n", flush=True)
        count += len(answer)
    print(f"{count} tokens in {time.perf_counter() - start:.1f} s, with compiling")


if __name__ == "__main__":
    main()
