"""Greedy generation with SmolLM2-135M in float32, from token ids to token ids."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxseq as js
from benchmarks.workload import DEVICE, Case, tensor, workload
from examples import generate, llama
from examples.chat import Chat, Sampling
from examples.scheduler import Scheduler
from examples.semantic_search import docstrings

NEW_TOKENS, GREEDY = 32, Sampling(temperature=0)


def with_transformers(prompts):
    import transformers  # It takes seconds, and few workloads need it.

    model = transformers.AutoModelForCausalLM.from_pretrained(llama.MODEL, dtype=torch.float32)
    model = model.to(DEVICE).eval()
    model.generation_config.eos_token_id = None
    ids, width = js.from_list(prompts), max(map(len, prompts))
    padded, mask = (tensor(js.to_padded(x, side="left")).long() for x in (ids, ids * 0 + 1))

    def run():
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
        return model.generate(padded, attention_mask=mask, **options)[:, width:]

    return {"transformers": run}


@jax.jit(static_argnames="config", donate_argnames="cache")
def padded_step(params, cache, filled, ids, config):
    """The same model, with a dense cache `[layers, B, T, heads, head size]` updated in place."""
    positions = filled + jnp.arange(ids.shape[1])
    mask = jnp.arange(cache[0].shape[2]) <= positions[:, None]

    def attend(cache, layer, *qkv):
        q, *new = (x.reshape(*ids.shape, *x.shape[1:]) for x in qkv)
        cache = tuple(
            jax.lax.dynamic_update_slice(old, x[None], (layer, 0, filled, 0, 0))
            for old, x in zip(cache, new, strict=True)
        )
        return cache, jax.nn.dot_product_attention(q, *(x[layer] for x in cache), mask=mask)

    flat = ids.ravel(), jnp.tile(positions, len(ids))
    hidden, cache = llama.forward(params, config, *flat, attend, cache)
    return cache, llama.logits(params, hidden.reshape(*ids.shape, -1)[:, -1]).argmax(1)


def padded_generate(params, config, prompts):
    ids, filled, answers = np.int32(prompts), 0, []
    heads = config.num_key_value_heads, config.head_dim
    shape = config.num_hidden_layers, len(ids), ids.shape[1] + NEW_TOKENS, *heads
    cache = jnp.zeros(shape), jnp.zeros(shape)
    for _ in range(NEW_TOKENS):
        cache, drawn = padded_step(params, cache, filled, ids, config)
        filled, ids = filled + ids.shape[1], np.asarray(drawn)[:, None]
        answers.append(ids)
    return np.hstack(answers)


@workload("SmolLM2, 8 prompts of 128 tokens, 32 new", must=1.0, shapes=(), lengths=[128] * 8)
@workload(
    "SmolLM2, 8 prompts of 16 to 600 tokens, 32 new",
    must=0.3,
    shapes=(),
    lengths=np.geomspace(16, 600, 8).round().astype(int),
)
def generation(lengths):
    params, config = llama.load()
    text = Chat(llama.MODEL).encode("\n\n".join(list(docstrings().values())[:200]))
    prompts = [text[700 * i : 700 * i + n] for i, n in enumerate(lengths)]

    def ours():
        answers = dict(generate.generate(params, config, prompts, NEW_TOKENS, GREEDY))
        return np.array([answers[i] for i in range(len(prompts))])

    if len(set(lengths)) == 1:
        peers = {"padded JAX": functools.partial(padded_generate, params, config, prompts)}
    else:
        peers = with_transformers(prompts)
    scheduler = Scheduler(prompts, NEW_TOKENS)
    table, filled, _, ids = scheduler.next_step()
    cache = generate.empty_cache(config, scheduler.pages)
    args = params, cache, table, filled, js.from_list([[0]] * 8), ids, jax.random.key(0)
    step = functools.partial(generate.step, config=config, sampling=GREEDY)
    return Case(args, step, None, peers, whole=ours, donated=(1,), tolerance=0)
