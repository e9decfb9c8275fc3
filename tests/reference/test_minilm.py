"""The semantic search example, with the real model from the Hugging Face hub."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from examples import pretrained, semantic_search

STORED = json.loads(Path(__file__).with_name("minilm.json").read_text())


def test_embeddings_are_those_of_transformers_and_compile_once():
    model = semantic_search.load()
    semantic_search.bert.clear_cache()
    got = model.embed(model.tokenize(STORED["texts"] * 7))  # More than one batch holds.
    np.testing.assert_allclose(got, STORED["embeddings"] * 7, rtol=0, atol=1e-4)
    assert semantic_search.bert._cache_size() == 1


def test_a_query_finds_its_function_with_the_model_in_a_folder(tmp_path, monkeypatch, capsys):
    for path in pretrained.download(semantic_search.MODEL, semantic_search.FILES):
        (tmp_path / path.name).symlink_to(path)
    everything = semantic_search.docstrings()
    assert len(everything) > 1000
    some = {name: text for name, text in everything.items() if name.startswith("shutil.")}
    monkeypatch.setattr(semantic_search, "docstrings", lambda: some)
    semantic_search.main(["--model", str(tmp_path), "extract", "a zip file"])
    assert "shutil.unpack_archive" in capsys.readouterr().out.splitlines()[1]


def test_a_model_that_cannot_be_had_is_explained(tmp_path, monkeypatch):
    def refuse(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(SystemExit, match=r"could not be downloaded: no route\n.*--model FOLDER"):
        semantic_search.main([])
    with pytest.raises(SystemExit, match=r"lacks config\.json, model\.safetensors"):
        semantic_search.main(["--model", str(tmp_path)])
