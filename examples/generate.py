"""Answers prompts of different lengths together, by continuous batching on a paged cache."""

import argparse
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxseq as js

sys.path.insert(0, str(Path(__file__).parent.parent))  # So that it runs as a script, from anywhere.
from examples import llama
from examples.chat import Chat, Sampling
from examples.scheduler import PAGE_SIZE, Scheduler

PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Rewrite this more politely: I sent you the report on Monday, and again on Wednesday, and you "
    "still have not read it. The meeting is tomorrow, so read it now.",
    "Name three planets.",
    "Why is the sky blue? Answer in one sentence.",
    "Say hello in French.",
]


def feed(params, config, cache, table, filled, tokens):
    """Appends `tokens` to each request. Returns the cache, and each request's next logits."""

    def attend(cache, layer, *qkv):
        q, k, v = map(tokens.with_values, qkv)
        pages = table * config.num_hidden_layers + layer
        cache = js.update_slice(cache, [k, v], filled, page_table=pages)
        out = js.attention(q, *cache, causal=True, key_lengths=filled + q.lengths, page_table=pages)
        return cache, out.values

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
def step(params, cache, table, filled, tokens, ids, key, *, config, sampling):
    """Compiles for two sizes: a chunk of prompts, and one token for each request."""
    cache, logits = feed(params, config, cache, table, filled, tokens)

    def draw(request, position, logits):  # The same draws, whatever else is in the batch.
        own_key = jax.random.fold_in(jax.random.fold_in(key, request), position)
        return sample(own_key, logits, sampling)

    return cache, jax.vmap(draw)(ids, filled + tokens.lengths, logits)


def empty_cache(config, pages):
    """One pool of keys and one of values, in which every layer has its own part of each page."""
    heads = config.num_key_value_heads, config.head_dim
    return [jnp.zeros((pages * config.num_hidden_layers, PAGE_SIZE, *heads)) for _ in "kv"]


def generate(params, config, prompts, max_tokens, sampling, stop=(), *, seed=0, **options):
    """For lists of token ids, yields the index of a prompt and an answer, as soon as that ends."""
    max_length = max(map(len, prompts)) + max_tokens
    if max_length > config.max_position_embeddings or not all(prompts):
        raise SystemExit(
            f"A prompt needs at least 1 token, and with its answer at most max_position_embeddings"
            f"={config.max_position_embeddings}. The longest needs {max_length}."
        )
    scheduler, key = Scheduler(prompts, max_tokens, stop, **options), jax.random.key(seed)
    cache, static = empty_cache(config, scheduler.pages), {"config": config, "sampling": sampling}
    while scheduler.requests:
        cache, drawn = step(params, cache, *scheduler.next_step(), key, **static)
        yield from scheduler.append(drawn.tolist())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=llama.MODEL, help="a name or a folder: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=80, help="of an answer: %(default)s")
    parser.add_argument("--max-batch-size", type=int, default=4, help="in requests: %(default)s")
    parser.add_argument("--samples", type=int, default=1, help="for each prompt: %(default)s")
    parser.add_argument("--pages", type=int, help=f"in the cache, of {PAGE_SIZE} tokens each")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="0 is no limit")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    given = {name: x for name in Sampling._fields if (x := getattr(options, name)) is not None}
    chat = Chat(options.model, **given)
    sampling, sizes = chat.sampling, ["max_tokens", "max_batch_size", "samples", "pages"]
    if min(options.max_tokens, options.max_batch_size, options.samples) < 1:
        parser.error("--max-tokens, --max-batch-size and --samples must be at least 1.")
    if not (sampling.temperature >= 0 and sampling.top_k >= 0 and 0 < sampling.top_p <= 1):
        parser.error("--temperature and --top-k cannot be negative, and --top-p lies in (0, 1].")

    model, prompts = llama.load(options.model), list(map(chat.prompt, options.prompts))
    start, count = time.perf_counter(), 0
    settings = {name: getattr(options, name) for name in [*sizes, "seed"]}
    for request, answer in generate(*model, prompts, sampling=sampling, stop=chat.stop, **settings):
        print(f"> {options.prompts[request]}\n{chat.decode(answer)}\n", flush=True)
        count += len(answer)
    print(f"{count} tokens in {time.perf_counter() - start:.1f} s, with compiling")


if __name__ == "__main__":
    main()
