"""Answers prompts of different lengths together, by continuous batching on a cache in place.

Each request in progress has a room in the cache. When it ends, the next request takes that room.
The step compiles for two sizes: a chunk of prompts, and one token for each room.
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
    """Appends `tokens` to each room. Returns the cache, and each room's next logits.

    The keys and the values in `cache` are `[layers * rooms * room size, heads, head size]`.
    """
    layer_size = len(cache[0]) // config.layers
    room_offsets = jnp.arange(len(tokens) + 1) * (layer_size // len(tokens))
    # The cache is never sliced. Sequence 0 covers the layers before this one, and has no token.
    new_offsets, start = jnp.pad(tokens.offsets, (1, 0)), jnp.pad(filled, (1, 0))

    def attend(cache, layer, *qkv):
        q, k, v = (js.Ragged(x, new_offsets) for x in qkv)
        offsets = jnp.pad(layer * layer_size + room_offsets, (1, 0))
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


def empty_cache(config, rooms, room_size):
    shape = config.layers * rooms * room_size, config.kv_heads, config.head_size
    return jnp.zeros(shape), jnp.zeros(shape)


@dataclasses.dataclass
class Room:
    request: int = 0
    filled: int = 0
    unread: list = dataclasses.field(default_factory=list)  # Empty if the room is free.
    answer: list = dataclasses.field(default_factory=list)


def take_tokens(rooms, chunk):
    """As many unread tokens as a step holds, first from prompts, so that chunks are full."""
    is_decoding = sum(len(room.unread) for room in rooms) <= len(rooms)
    capacity = left = len(rooms) if is_decoding else max(chunk, len(rooms))
    parts = {}
    for i, room in sorted(enumerate(rooms), key=lambda x: (bool(x[1].answer), x[1].request)):
        parts[i], room.unread = room.unread[:left], room.unread[left:]
        left -= len(parts[i])
    return js.from_list([parts[i] for i in range(len(rooms))], capacity=capacity)


def generate(params, config, prompts, max_tokens, sampling, stop=(), rooms=8, seed=0):
    """For lists of token ids, yields the number of each and its answer, as soon as that ends."""
    room_size = max(map(len, prompts)) + max_tokens
    if room_size > config.max_length or not all(prompts):
        raise SystemExit(
            f"A prompt needs at least 1 token, and with its answer at most {config.max_length} "
            f"(max_position_embeddings). The longest needs {room_size}."
        )
    waiting = (Room(i, unread=list(prompt)) for i, prompt in enumerate(prompts))
    rooms = list(itertools.islice(waiting, rooms))
    chunk = min(max(sum(len(room.unread) for room in rooms), MIN_CHUNK), MAX_CHUNK)
    cache, key = empty_cache(config, len(rooms), room_size), jax.random.key(seed)
    while any(room.unread for room in rooms):
        filled, requests = np.int32([(room.filled, room.request) for room in rooms]).T
        tokens = take_tokens(rooms, chunk)
        cache, drawn = step(
            params, cache, filled, tokens, key, requests, config=config, sampling=sampling
        )
        counts = tokens.lengths.tolist()
        for i, (room, token) in enumerate(zip(rooms, drawn.tolist(), strict=True)):
            room.filled += counts[i]
            if not counts[i] or room.unread:
                continue
            if token not in stop:
                room.answer.append(token)
            if token in stop or len(room.answer) == max_tokens:
                yield room.request, room.answer
                rooms[i] = next(waiting, Room())
            else:
                room.unread = [token]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=llama.MODEL, help="a name or a folder: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=80, help="of an answer: %(default)s")
    parser.add_argument("--rooms", type=int, default=4, help="requests at once: %(default)s")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="0 is no limit")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    chat = Chat(options.model)
    given = {name: getattr(options, name) for name in Sampling._fields}
    sampling = chat.sampling._replace(**{name: x for name, x in given.items() if x is not None})
    if min(options.max_tokens, options.rooms) < 1:
        parser.error("--max-tokens and --rooms must be at least 1.")
    if not (sampling.temperature >= 0 and sampling.top_k >= 0 and 0 < sampling.top_p <= 1):
        parser.error("--temperature and --top-k cannot be negative, and --top-p lies in (0, 1].")

    model, prompts = llama.load(options.model), list(map(chat.prompt, options.prompts))
    start, count = time.perf_counter(), 0
    for request, answer in generate(
        *model, prompts, options.max_tokens, sampling, chat.stop, options.rooms, options.seed
    ):
        print(f"> {options.prompts[request]}\n{chat.tokenizer.decode(answer)}\n", flush=True)
        count += len(answer)
    print(f"{count} tokens in {time.perf_counter() - start:.1f} s, with compiling")


if __name__ == "__main__":
    main()
