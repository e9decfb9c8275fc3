"""The transcription example with the real model, beside transformers. `make test-speech`."""

import json
import re

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers

import jaxseq as js
from examples import transcribe


@pytest.fixture(scope="module")
def run():
    model, paths = transcribe.Model(), transcribe.default_clips()
    clips = list(map(transcribe.read_audio, paths))
    return model, paths, clips, model.logits(clips)


def test_each_clip_gets_the_logits_that_transformers_gives_it_alone(run):
    """In float64. In float32, transformers is itself up to 3e-3 from that."""
    *_, clips, logits = run
    peer = transformers.Wav2Vec2ForCTC.from_pretrained(transcribe.MODEL).double().eval()
    prepare = transformers.Wav2Vec2FeatureExtractor.from_pretrained(transcribe.MODEL)
    for clip, got in zip(clips, js.to_list(logits), strict=True):
        with torch.no_grad():
            inputs = prepare(clip, sampling_rate=transcribe.RATE, return_tensors="pt")
            expected = peer(inputs.input_values.double()).logits[0].numpy()
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3)


def test_word_times_agree_with_those_of_pocketsphinx(run):
    model, paths, _, logits = run
    stored = json.loads(paths[1].with_suffix(".json").read_text())["w"]
    spans = {word["t"].upper(): (word["b"], word["b"] + word["d"]) for word in stored}
    shared = [(times, spans[word]) for word, *times in model.words(logits)[1] if word in spans]
    assert len(shared) >= 5
    np.testing.assert_allclose(*zip(*shared, strict=True), rtol=0, atol=0.2)


def test_stereo_another_rate_and_a_clip_with_no_frame(run, tmp_path, capsys):
    louder = soxr.resample(run[2][4], transcribe.RATE, 44_100)
    soundfile.write(tmp_path / "a.flac", np.stack([0 * louder, louder], 1), 44_100)
    soundfile.write(tmp_path / "b.wav", np.zeros(9), 8000)
    (tmp_path / "a.txt").write_text("He might even have been made amiable, himself.")
    transcribe.main([str(tmp_path / "a.flac"), str(tmp_path / "b.wav")])
    output = capsys.readouterr().out
    assert "a.flac: HE MIGHT EVEN HAVE BEEN MADE" in output
    assert "b.wav: \n" in output
    assert float(re.search(r"rate: (\S+)%.* of 8 words, 1 clips", output)[1]) <= 25


def test_a_model_that_transformers_has_saved_anew(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.Wav2Vec2Config(
        **sizes, num_hidden_layers=1, conv_dim=[4] * 7, layer_norm_eps=1e-2
    )
    peer = transformers.Wav2Vec2ForCTC(config).eval()
    peer.save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text("{}")
    clip = np.random.default_rng(0).standard_normal(9000, np.float32)
    expected = peer(torch.tensor((clip - clip.mean()) / clip.std())[None]).logits[0].detach()
    np.testing.assert_allclose(transcribe.Model(tmp_path).logits([clip])[0], expected, atol=1e-5)
