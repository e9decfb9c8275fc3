"""The semantic search example, with the real model from the Hugging Face hub."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from examples import semantic_search

STORED = json.loads(Path(__file__).with_name("minilm.json").read_text())
FILES = ["config.json", "tokenizer.json", "model.safetensors"]


def test_embeddings_are_those_of_transformers_and_compile_once():
    model = semantic_search.load()
    semantic_search.bert.clear_cache()
    got = model.embed(model.tokenize(STORED["texts"] * 7))  # More than one batch holds.
    np.testing.assert_allclose(got, STORED["embeddings"] * 7, rtol=0, atol=1e-4)
    assert semantic_search.bert._cache_size() == 1


def test_a_query_finds_its_function_with_the_model_in_a_folder(folder, monkeypatch, capsys):
    everything = semantic_search.docstrings()
    assert len(everything) > 1000
    some = {name: text for name, text in everything.items() if name.startswith("shutil.")}
    monkeypatch.setattr(semantic_search, "docstrings", lambda: some)
    semantic_search.main(["--model", str(folder), "extract", "a zip file"])
    assert "shutil.unpack_archive" in capsys.readouterr().out.splitlines()[1]


def test_a_model_that_cannot_be_had_is_explained(folder):
    with pytest.raises(SystemExit, match=r"(?s)Cannot load .*nowhere: .*--model takes a name"):
        semantic_search.main(["--model", str(folder / "nowhere")])
    for file in reversed(FILES):
        (folder / file).unlink()
        with pytest.raises(SystemExit, match=file):
            semantic_search.main(["--model", str(folder)])


@pytest.fixture
def folder(tmp_path):
    """The model, as if it had no settings but those that a test writes."""
    for file in FILES:
        (tmp_path / file).symlink_to(huggingface_hub.hf_hub_download(semantic_search.MODEL, file))
    return tmp_path


def write_settings(folder, files):
    for name, settings in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if path.exists():
            settings = json.loads(path.read_bytes()) | settings
            path.unlink()
        path.write_text(json.dumps(settings))


def modules(*kinds):
    prefix = "sentence_transformers.models"
    return {"modules.json": [{"path": kind, "type": f"{prefix}.{kind}"} for kind in kinds]}


POOLED = modules("Transformer", "Pooling")


@pytest.mark.parametrize(
    "files",
    [
        {
            "sentence_bert_config.json": {"max_seq_length": 9},
            "Pooling/config.json": {
                "pooling_mode_cls_token": True,
                "pooling_mode_mean_tokens": False,
            },
        },
        {
            "tokenizer_config.json": {"model_max_length": 9},
            "Pooling/config.json": {"pooling_mode": "cls"},
        },
    ],
    ids=["old", "new"],
)
def test_the_length_and_pooling_of_a_model_are_honoured(folder, files):
    write_settings(folder, POOLED | files)
    model = semantic_search.load(folder)
    assert (len(model.tokenize(["word " * 99])[0]), model.config.pooling) == (9, "first")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"hidden_act": "relu"}}, "hidden_act='relu'"),
        ({"config.json": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        (modules("Transformer", "Pooling", "Dense"), "modules=.*Dense"),
        (POOLED | {"Pooling/config.json": {"pooling_mode_max_tokens": True}}, "max_tokens"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "query"}}, "prompt"),
    ],
)
def test_other_settings_are_refused_by_name(folder, files, message):
    write_settings(folder, files)
    with pytest.raises(SystemExit, match=message):
        semantic_search.load(folder)
