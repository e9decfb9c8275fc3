"""The examples' prompts, stop tokens and settings, on a tokenizer of single characters."""

import json
import re
import string

import pytest
import tokenizers
import transformers

from examples import finetune, generate
from examples.chat import Chat, Sampling
from tests.reference.write_llama import write_tiny

SPECIAL = ["<unk>", "<s>", "</s>", "<end>"]
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}END{% endfor %}"


def write_chat(folder, template=TURNS, end="<end>", generation=None, model=None, **of_tokenizer):
    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *string.printable, "é"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    of_tokenizer = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": template and template.replace("END", end),
        **of_tokenizer,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(of_tokenizer))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return write_tiny(folder, **model or {})


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% if tools is not none %}tools{% endif %}" + TURNS, "user:<é><end>"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{% generation %}" + TURNS + "{% endgeneration %}", "user:<é><end>"),
        ("{{ bos_token }}" + TURNS, "<s>user:<é><end>"),
    ],
    ids=["tools", "tojson", "generation", "bos"],
)
def test_the_prompt_is_that_of_transformers(template, text, tmp_path):
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": "<s>"}')
    got = Chat(write_chat(tmp_path, template)).prompt("<é>")
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "<é>"}]
    assert got == peer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert peer.decode(got) == text


@pytest.mark.parametrize(
    ("end", "of_tokenizer", "of_generation", "stop"),
    [
        ("</s>", None, [0, 2], [2, 0]),
        ("{{ eos_token }}", "<end>", None, [3]),
        ("<end>", "</s>", 0, [3, 2, 0]),
        (" <end>\n</s>", None, None, [3]),
        ("\n", "</s>", [0, 2], [2, 0]),
    ],
)
def test_answers_end_as_the_template_ends_a_turn(
    end, of_tokenizer, of_generation, stop, tmp_path, monkeypatch
):
    generation = {"eos_token_id": of_generation}
    chat = Chat(write_chat(tmp_path, end=end, generation=generation, eos_token=of_tokenizer))
    assert chat.stop == stop
    monkeypatch.setattr(finetune, "docstrings", lambda: {"math.f": "Adds."})
    train, held_out = finetune.make_examples(chat)
    assert [x["answer"] for x in train + held_out] == [[*chat.encode("f"), stop[0]]]


def test_the_finetuning_program_runs_to_its_guesses(tmp_path, monkeypatch, capsys):
    # The tiny model's vocabulary ends with the digits and the small letters.
    model = write_chat(tmp_path, "{% for m in messages %}{{ m.content }}END{% endfor %}")
    monkeypatch.setattr(finetune, "SYSTEM", "name")
    monkeypatch.setattr(finetune, "docstrings", lambda: {f"m.f{i}": "adds" for i in range(40)})
    finetune.main(["--model", model, "--folder", str(tmp_path / "saves"), "--steps", "2"])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"held-out loss \w+: (.*)", output))
    assert after < before
    assert re.search(r"for f\d+, it says \w", output)


def test_training_needs_a_token_to_end_on(tmp_path):
    with pytest.raises(SystemExit, match="Set its eos_token_id"):
        finetune.make_examples(Chat(write_chat(tmp_path, end="\n", generation={})))


NEUTRAL = {"num_return_sequences": 1, "num_beams": 1, "length_penalty": 2.0, "suppress_tokens": []}


@pytest.mark.parametrize(
    ("generation", "overrides", "sampling"),
    [
        (None, {}, Sampling(0, 50, 1)),
        ({"temperature": 0.6, "min_p": 0.1}, {}, Sampling(0, 50, 1)),
        ({"do_sample": True}, {}, Sampling(1, 50, 1)),
        ({"do_sample": True, "top_k": 7, **NEUTRAL}, {}, Sampling(1, 7, 1)),
        ({"do_sample": True, "top_p": 0.5}, {"temperature": 0}, Sampling(0, 50, 0.5)),
        ({"temperature": 0.6}, {"top_k": 3}, Sampling(0.6, 3, 1)),
    ],
)
def test_sampling_has_the_defaults_of_transformers(generation, overrides, sampling, tmp_path):
    assert Chat(write_chat(tmp_path, generation=generation), **overrides).sampling == sampling


def test_without_a_generation_config_the_settings_are_in_the_config(tmp_path):
    chat = Chat(write_chat(tmp_path, model={"do_sample": True, "top_k": 7, "eos_token_id": 0}))
    assert (chat.sampling, chat.stop) == (Sampling(1, 7, 1), [3, 0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("repetition_penalty", 1.2),
        ("eta_cutoff", 0.5),
        ("num_beams", 2),
        ("num_return_sequences", 2),
        ("suppress_tokens", [5]),
        ("forced_eos_token_id", 0),
    ],
)
def test_a_generation_setting_that_is_not_implemented_is_refused_by_name(name, value, tmp_path):
    with pytest.raises(SystemExit, match=f"has {name}="):
        Chat(write_chat(tmp_path, generation={"do_sample": True, name: value}))


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat_template"), ("{{ raise_exception('No.') }}", "template fails: No.")],
)
def test_a_missing_or_failing_template_is_explained(template, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        generate.main(["--model", write_chat(tmp_path, template)])


def test_the_code_of_a_model_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")  # transformers asks, by default.
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    with pytest.raises(SystemExit, match="own code is never run"):
        generate.main(["--model", write_chat(tmp_path, model=own)])
    assert not (tmp_path / "ran").exists()
