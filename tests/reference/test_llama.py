"""The examples that generate and fine-tune, against stored results of transformers."""

import json

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import jaxseq as js
from examples import finetune, generate, llama
from examples.chat import Chat, Sampling
from examples.scheduler import PAGE_SIZE, Scheduler
from tests.reference import write_llama
from tests.reference.write_llama import NEW_TOKENS, write_tiny
from tests.support import assert_trees_close, count_compilations

STORED, GREEDY = json.loads(write_llama.STORED.read_bytes()), Sampling(temperature=0)


@pytest.fixture
def tiny(tmp_path):
    return llama.load(write_tiny(tmp_path))


def answers(model, prompts, sampling=GREEDY, **options):
    found = dict(generate.generate(*model, prompts, NEW_TOKENS, sampling, **options))
    return [found[i] for i in range(len(prompts))]


def next_logits(params, config, prompts):
    tokens = js.from_list(prompts)
    width = -(-int(tokens.lengths.max()) // PAGE_SIZE)
    table = np.arange(len(tokens) * width).reshape(-1, width)
    cache, feed = generate.empty_cache(config, table.size), jax.jit(generate.feed, static_argnums=1)
    return feed(params, config, cache, table, 0 * tokens.lengths, tokens)[1]


def examples_of(stored):
    pairs = zip(stored["prompts"], stored["greedy"], strict=True)
    return [{"tokens": prompt + answer[:-1], "answer": answer} for prompt, answer in pairs]


@pytest.mark.parametrize("kind", ["tiny", "real"])
def test_logits_tokens_and_loss_are_those_of_transformers(kind, tiny):
    stored, (params, config) = STORED[kind], tiny if kind == "tiny" else llama.load()
    logits = next_logits(params, config, stored["prompts"])
    stride = 1 if kind == "tiny" else write_llama.STRIDE
    np.testing.assert_allclose(logits[:, ::stride], stored["logits"], rtol=0, atol=1e-3)
    assert answers((params, config), stored["prompts"], max_batch_size=2) == stored["greedy"]
    loss = finetune.evaluate(finetune.init_lora(params), params, config, examples_of(stored))
    np.testing.assert_allclose(loss, np.mean(stored["losses"]) / NEW_TOKENS, rtol=1e-4)


@pytest.mark.parametrize("variant", write_llama.VARIANTS)
def test_a_model_that_is_stored_otherwise_gives_the_logits_of_transformers(variant, tmp_path):
    model = llama.load(write_tiny(tmp_path, **write_llama.VARIANTS[variant]))
    logits = next_logits(*model, STORED[variant]["prompts"])
    np.testing.assert_allclose(logits, STORED[variant]["logits"], rtol=0, atol=1e-3)


def test_the_chat_template_is_that_of_transformers():
    chat = Chat(llama.MODEL)
    assert list(map(chat.prompt, write_llama.TEXTS)) == STORED["real"]["prompts"]
    assert chat.stop == chat.encode("<|im_end|>")


def test_a_request_ends_at_a_stop_token_and_the_next_compiles_nothing(tiny):
    prompts, greedy = STORED["tiny"]["prompts"], STORED["tiny"]["greedy"]
    stop = [greedy[0][3], greedy[2][0]]
    expected = [x[: min(x.index(s) if s in x else NEW_TOKENS for s in stop)] for x in greedy]
    answers(tiny, prompts[:2], max_batch_size=2)
    with count_compilations() as seen:
        assert answers(tiny, prompts * 2, stop=stop, max_batch_size=2) == expected * 2
    assert not seen


def test_draws_follow_the_seed_and_not_the_other_requests(tiny):
    prompts, sampling = STORED["tiny"]["prompts"], Sampling(1.5, 10, 0.95)
    together = answers(tiny, prompts, sampling, max_batch_size=2)
    assert together == answers(tiny, prompts, sampling, max_batch_size=1)
    assert together != answers(tiny, prompts, sampling, max_batch_size=2, seed=1)


def test_samples_differ_and_do_not_depend_on_the_size_of_the_pool(tiny):
    prompts, sampling = STORED["tiny"]["prompts"], Sampling(1.5, 10, 0.95)

    def draw(**options):
        return sorted(generate.generate(*tiny, prompts, NEW_TOKENS, sampling, samples=3, **options))

    plenty = draw(max_batch_size=2)
    assert len({(i, *answer) for i, answer in plenty}) == 3 * len(prompts)
    assert all(x in plenty for x in enumerate(answers(tiny, prompts, sampling, max_batch_size=2)))
    assert draw(max_batch_size=2, pages=Scheduler(prompts, NEW_TOKENS).width) == plenty


def simulate(prompts, max_tokens, **options):
    """Runs a model whose next token is the sum of what the pages hold. Counts the tokens read."""
    scheduler, found, read = Scheduler(prompts, max_tokens, **options), [], 0
    pool = np.zeros((scheduler.pages, PAGE_SIZE), int)
    while scheduler.requests:
        table, filled, tokens, _ = scheduler.next_step()
        assert all(len(r.pages) == -(-r.filled // PAGE_SIZE) for r in scheduler.requests)
        drawn, parts = [], tokens.tolist()
        for row, start, part in zip(table, filled, parts, strict=True):
            at = np.arange(start, start + len(part))
            pool[row[at // PAGE_SIZE], at % PAGE_SIZE] = part
        for row, start, part in zip(table, filled, parts, strict=True):
            drawn.append(int(pool[row].ravel()[: start + len(part)].sum() % 97))
        read += sum(map(len, parts))
        found += scheduler.append(drawn)
    return sorted(found), read


@pytest.mark.parametrize("pages", [None, 60, 44, 43])
def test_every_request_ends_rightly_however_few_pages_are_left(pages):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(97, size=n).tolist() for n in [640, 1, 16, 17, 600, 33, 200]]
    found, read = simulate(prompts, 40, max_batch_size=5, samples=3, pages=pages)
    texts = [list(prompt) for prompt in prompts]
    for text in texts * 40:
        text.append(sum(text) % 97)
    assert found == [(i, text[-40:]) for i, text in enumerate(texts) for _ in range(3)]
    if pages is None:  # Each prompt is read once, but for its last page.
        assert read <= sum(map(len, prompts)) + len(prompts) * (2 * PAGE_SIZE + 3 * 39)


def test_a_pool_that_is_too_small_is_refused():
    with pytest.raises(SystemExit, match="needs 2 pages, but there are 1"):
        Scheduler([[1] * 16], 1, pages=1)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1, 0, 1), [1, 4, 2, 3]),
        (Sampling(0.5, 9, 1), [1, 16, 4, 9]),
        (Sampling(1, 3, 1), [0, 4, 2, 3]),
        (Sampling(1, 3, 0.75), [0, 4, 0, 3]),
        (Sampling(1, 4, 0.75), [0, 4, 2, 3]),
        (Sampling(1, 4, 0.01), [0, 1, 0, 0]),
    ],
)
def test_top_k_and_then_top_p(sampling, weights):
    keys, logits = jax.random.split(jax.random.key(0), 4000), np.log(np.float32([1, 4, 2, 3]))
    draws = jax.jit(jax.vmap(lambda key: generate.sample(key, logits, sampling)))(keys)
    shares = np.bincount(draws, minlength=4) / len(draws)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.15)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type='linear'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "rope_type='yarn'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"without": "lm_head"}, "needs .*lm_head.weight"),
        ({"quantization_config": {}}, "quantization_config"),
        ({"max_position_embeddings": 311}, "max_position_embeddings"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(settings, name, tmp_path):
    with pytest.raises(SystemExit, match=name):
        answers(llama.load(write_tiny(tmp_path, **settings)), STORED["tiny"]["prompts"])


def test_it_answers_with_the_model_in_a_folder(tmp_path, capsys):
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    for file in files:
        (tmp_path / file).symlink_to(hf_hub_download(llama.MODEL, file))
    generate.main(["--model", str(tmp_path), "--max-batch-size", "1", write_llama.TEXTS[0]])
    assert "The capital of France is Paris.\n" in capsys.readouterr().out


def test_training_learns_and_resumes_to_the_same_weights(tiny, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(40, size=n).tolist() for n in rng.integers(1, 200, 50)]
    examples = [{"tokens": [*prompt, 5], "answer": [5, 7]} for prompt in prompts]

    def train(folder, name="tiny"):
        return finetune.train(*tiny, examples, 12, tmp_path / folder, name)

    whole, step, calls = train("whole"), finetune.train_step, []
    before = finetune.evaluate(finetune.init_lora(tiny[0]), *tiny, examples)
    assert finetune.evaluate(whole, *tiny, examples) < before - 0.02

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return step(*args)

    monkeypatch.setattr(finetune, "train_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train("parts")
    assert_trees_close(train("parts"), whole, 0)
    assert len(calls) == 8 + 12 - finetune.SAVE_EVERY
    with pytest.raises(SystemExit, match="another model"):
        train("parts", "other")


def test_the_loss_never_holds_all_logits(tiny):
    params, config, vocabulary = {**tiny[0], "head": np.zeros((12, 49_152), "f")}, tiny[1], 49_152
    tokens = js.from_lengths(np.zeros(4096, np.int32), [4000, 96])
    gradient = jax.jit(jax.grad(finetune.total_loss), static_argnums=2)
    program = gradient.lower(finetune.init_lora(params), params, config, tokens, tokens).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 4096 * vocabulary / 8


def test_no_held_out_name_is_trained_on():
    train, held_out = finetune.make_examples(Chat(llama.MODEL))
    assert len(train) > 5 * len(held_out) > 250
    assert {tuple(x["answer"]) for x in train}.isdisjoint(tuple(x["answer"]) for x in held_out)
