"""The transcription example with the real model, beside transformers. `make test-speech`."""

import json
import re
import string

import numpy as np
import pytest
import torch
import transformers

import jaxseq as js
from examples import transcribe
from tests.audio import encode


@pytest.fixture(scope="module")
def run():
    model, paths = transcribe.Model(), transcribe.default_clips()
    clips = [transcribe.read_audio(path, model.rate) for path in paths]
    return model, paths, clips, model.logits(clips)


def test_each_clip_gets_the_logits_that_transformers_gives_it_alone(run):
    """In float64. In float32, transformers is itself up to 3e-3 from that."""
    *_, clips, logits = run
    peer = transformers.Wav2Vec2ForCTC.from_pretrained(transcribe.MODEL).double().eval()
    prepare = transformers.Wav2Vec2FeatureExtractor.from_pretrained(transcribe.MODEL)
    for clip, got in zip(clips, js.to_list(logits), strict=True):
        with torch.no_grad():
            inputs = prepare(clip, sampling_rate=16_000, return_tensors="pt")
            expected = peer(inputs.input_values.double()).logits[0].numpy()
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3)


def test_word_times_agree_with_those_of_pocketsphinx(run):
    model, paths, _, logits = run
    stored = json.loads(paths[1].with_suffix(".json").read_text())["w"]
    spans = {word["t"].upper(): (word["b"], word["b"] + word["d"]) for word in stored}
    shared = [(times, spans[word]) for word, *times in model.words(logits)[1] if word in spans]
    assert len(shared) >= 5
    np.testing.assert_allclose(*zip(*shared, strict=True), rtol=0, atol=0.2)


def test_opposite_channels_another_rate_and_a_clip_with_no_frame(run, tmp_path, capsys):
    clip = transcribe.read_audio(run[1][4], 44_100)
    (tmp_path / "a.flac").write_bytes(encode([clip, -clip], 44_100, "flac", "flac", piped=True))
    (tmp_path / "b.wav").write_bytes(encode([np.zeros(99)], 8000, "wav", "pcm_s16le"))
    (tmp_path / "a.txt").write_text("He might even have been made amiable, himself.")
    transcribe.main([str(tmp_path / "a.flac"), str(tmp_path / "b.wav")])
    output = capsys.readouterr().out
    assert "a.flac: HE MIGHT EVEN HAVE BEEN MADE" in output
    assert "b.wav: \n" in output
    assert float(re.search(r"rate: (\S+)%.* of 8 words, 1 clips", output)[1]) <= 25


@pytest.mark.parametrize("do_normalize", [True, False])
def test_a_model_that_transformers_has_saved_anew(tmp_path, do_normalize):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.Wav2Vec2Config(
        **sizes, num_hidden_layers=1, conv_dim=[4] * 7, layer_norm_eps=1e-2
    )
    peer = transformers.Wav2Vec2ForCTC(config).eval()
    peer.save_pretrained(tmp_path)
    letters = ["|", "[PAD]", *string.ascii_uppercase, "<s>", "</s>", "<unk>", "'"]
    (tmp_path / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        tmp_path / "vocab.json", pad_token="[PAD]", do_lower_case=True
    )
    prepare = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000, do_normalize=do_normalize)
    transformers.Wav2Vec2Processor(prepare, tokenizer).save_pretrained(tmp_path)

    clip = np.random.default_rng(0).standard_normal(9000, np.float32) / 1000
    inputs = prepare(clip, sampling_rate=8000, return_tensors="pt").input_values
    model = transcribe.Model(tmp_path)
    np.testing.assert_allclose(model.logits([clip])[0], peer(inputs).logits[0].detach(), atol=1e-5)

    path = tokenizer.convert_tokens_to_ids(["A", "A", "[PAD]", "A", "|", "[PAD]", "B"])
    (words,) = model.words(js.from_list([np.eye(32, dtype=np.float32)[path]]))
    expected = tokenizer.decode(path, output_word_offsets=True).word_offsets
    assert [word for word, *_ in words] == [x["word"].lower() for x in expected] == ["aa", "b"]
    frames = [(x["start_offset"], x["end_offset"]) for x in expected]
    np.testing.assert_allclose([times for _, *times in words], np.multiply(frames, 320 / 8000))
