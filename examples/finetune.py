"""Teaches a chat model to name a function from its docstring, by LoRA on packed examples.

The data is Python's standard library, with a tenth held out. Training is saved as it goes. Started
again, it resumes and reaches the same weights as a run that never stopped.
"""

import argparse
import functools
import sys
import zlib
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from tqdm import tqdm

import jaxseq as js

sys.path.insert(0, str(Path(__file__).parent.parent))  # So that it runs as a script, from anywhere.
from examples import llama
from examples.chat import Chat, Sampling
from examples.generate import generate
from examples.pretrained import require
from examples.semantic_search import docstrings

SYSTEM = "Name this Python function."
SIZES = {"capacity": {"tokens": 1024, "answer": 192}, "num_sequences": 32, "open_batches": 4}
RANK, LOSS_CHUNK, SAVE_EVERY = 8, 64, 5
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))


def make_examples(chat):
    """Those for training, and those held out. The model reads `tokens`, and ends on `answer`."""
    if not chat.stop:
        raise SystemExit("The model has no token to end an answer with. Set its eos_token_id.")
    train, held_out = [], []
    for path, docstring in docstrings().items():
        name, summary = path.rpartition(".")[2], " ".join(docstring.split("\n\n")[0].split()[:40])
        prompt, answer = chat.prompt(summary, SYSTEM), [*chat.encode(name), chat.stop[0]]
        if name not in summary and len(prompt) <= 256:
            part = held_out if zlib.crc32(name.encode()) % 10 == 0 else train
            part.append({"tokens": prompt + answer[:-1], "answer": answer})
    return train, held_out


def init_lora(params):
    """A low-rank update `down @ up` to each layer's queries, keys and values (Hu et al., 2021)."""
    layers, inputs, outputs = params["layers"]["qkv"].shape
    down = jax.random.normal(jax.random.key(0), (layers, inputs, RANK)) / inputs**0.5
    return {"down": down, "up": jnp.zeros((layers, RANK, outputs))}


def merge(params, lora):
    qkv = params["layers"]["qkv"] + lora["down"] @ lora["up"]
    return {**params, "layers": {**params["layers"], "qkv": qkv}}


def total_loss(lora, params, config, tokens, answer):
    """The cross-entropy of the answers' tokens, summed."""

    def attend(cache, _, *qkv):
        return cache, js.attention(*map(tokens.with_values, qkv), causal=True).values

    hidden, _ = llama.forward(merge(params, lora), config, tokens.values, tokens.positions, attend)
    start = js.broadcast(tokens.lengths - answer.lengths, answer)
    hidden = js.gather(tokens.with_values(hidden), start + answer.with_values(answer.positions))

    @jax.checkpoint  # Or the backward pass would keep the logits of every chunk.
    def token_loss(pair):
        logits = llama.logits(params, pair[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, pair[1])

    losses = jax.lax.map(token_loss, (hidden.values, answer.values), batch_size=LOSS_CHUNK)
    return answer.with_values(losses).sum()


@jax.jit(static_argnames="config")
def train_step(lora, state, params, config, data):
    def mean_loss(lora):
        return total_loss(lora, params, config, **data) / data["answer"].lengths.sum()

    loss, grads = jax.value_and_grad(mean_loss)(lora)
    updates, state = OPTIMIZER.update(grads, state)
    return optax.apply_updates(lora, updates), state, loss


def evaluate(lora, params, config, examples):
    loss = functools.partial(jax.jit(total_loss, static_argnames="config"), lora, params, config)
    total = sum(loss(**data) for data, _ in js.batches(examples, **SIZES))
    return float(total) / sum(len(example["answer"]) for example in examples)


def train(params, config, examples, steps, folder, model_name):
    lora = init_lora(params)
    state, options = OPTIMIZER.init(lora), ocp.CheckpointManagerOptions(max_to_keep=1)
    stream = js.batches(grain.MapDataset.source(examples).shuffle(seed=0).repeat(), **SIZES)
    run = {"model": model_name, "data": zlib.crc32(repr(examples).encode())}
    with ocp.CheckpointManager(folder, options=options) as saved:
        if done := saved.latest_step() or 0:
            about = saved.restore(done, args=ocp.args.Composite(about=ocp.args.JsonRestore())).about
            if about["run"] != run:
                raise SystemExit(f"{folder} is from another model or Python. Pass a new --folder.")
            weights = ocp.args.Composite(weights=ocp.args.StandardRestore((lora, state)))
            lora, state = saved.restore(done, args=weights).weights
            stream.set_state(about["stream"])
            print(f"resuming after step {done}")
        progress = tqdm(range(done + 1, steps + 1), "training", max(steps, done), initial=done)
        for step in progress:
            lora, state, loss = train_step(lora, state, params, config, next(stream).data)
            progress.set_postfix(loss=f"{loss:.3f}")
            if step % SAVE_EVERY == 0 or step == steps:
                about = ocp.args.JsonSave({"run": run, "stream": stream.get_state()})
                weights = ocp.args.StandardSave((lora, state))
                saved.save(step, args=ocp.args.Composite(weights=weights, about=about))
    return lora


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.MODEL, help="a name or a folder: %(default)s")
    parser.add_argument("--folder", type=Path, default="build/finetune", help="for the saves")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args(arguments)
    chat, (params, config) = Chat(options.model), llama.load(options.model)
    require(options.model, vars(config), attention_dropout=[0, None])
    examples, held_out = make_examples(chat)

    print(f"held-out loss before: {evaluate(init_lora(params), params, config, held_out):.3f}")
    lora = train(params, config, examples, options.steps, options.folder.resolve(), options.model)
    print(f"held-out loss after: {evaluate(lora, params, config, held_out):.3f}")

    shown = held_out[:: len(held_out) // 4 + 1]
    prompts = [x["tokens"][: len(x["tokens"]) - len(x["answer"]) + 1] for x in shown]
    for i, guess in generate(merge(params, lora), config, prompts, 12, Sampling(0), chat.stop):
        name, guess = map(chat.decode, (shown[i]["answer"], guess))
        print(f"  for {name}, it says {guess}")
    return lora


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Run it again to resume.") from None
