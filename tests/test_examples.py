"""The example programs. Those with a language model are in tests/reference."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import data_parallel, recommender, speaker_id, transcribe
from tests.audio import encode

pytestmark = pytest.mark.usefixtures("unoptimized")

RATE, WAV, MP3 = 16_000, ("wav", "pcm_s16le"), ("mp3", "libmp3lame")


def test_the_demo_reaches_95_percent_with_one_trace(capsys):
    speaker_id.main()
    output = capsys.readouterr().out
    assert "training step traces: 1\n" in output
    assert float(re.search(r"test accuracy: (\d+\.\d)%", output)[1]) >= 95


def test_the_recommender_beats_its_baseline_and_resumes(tmp_path, capsys):
    straight = recommender.main(tmp_path, 2)
    baseline, model = map(float, re.findall(r"RMSE.*: (\S+)", capsys.readouterr().out))
    assert model < 0.9 * baseline
    shutil.rmtree(tmp_path / "checkpoints")
    recommender.main(tmp_path, 1)
    assert (recommender.main(tmp_path, 2) == straight).all()
    assert "resuming after epoch 1" in capsys.readouterr().out


def test_importing_transformers_without_torch_is_silent():
    code = "import sys; sys.modules['torch'] = None; import examples.pretrained"
    environment = {key: x for key, x in os.environ.items() if not key.startswith("TRANSFORMERS")}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent.parent,
        env=environment,
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")


def tone(rate, seconds=1):
    return np.sin(np.arange(seconds * rate) * 2 * np.pi * 440 / rate) / 2


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "clip").write_bytes(data)
        return transcribe.read_audio(tmp_path / "clip", RATE)

    return read


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
@pytest.mark.parametrize(("gains", "gain"), [([1], 1), ([1, 0], 0.5), ([1, 1], 1), ([1, -1], 1)])
def test_audio_is_resampled_and_its_channels_never_cancel(read, rate, gains, gain):
    got = read(encode(np.outer(gains, tone(rate)), rate, *WAV))
    np.testing.assert_allclose(got[99:-99], gain * tone(RATE)[99:-99], atol=1e-3)


@pytest.mark.parametrize(
    ("format", "codec", "piped"),
    [(*MP3, True), ("flac", "flac", True), (*WAV, True), ("ipod", "aac", False)],
    ids=["piped MP3", "piped FLAC", "piped WAV", "M4A"],
)
def test_audio_is_read_whole(read, format, codec, piped):
    got = read(encode([tone(44_100, 3)], 44_100, format, codec, piped))
    assert 3 <= len(got) / RATE < 3.1  # A lossy codec adds some silence.
    np.testing.assert_allclose(got[-RATE : -RATE // 10].std(), tone(RATE).std(), rtol=0.1)


def test_a_tag_that_is_not_utf_8_does_not_matter(read):
    data = encode([tone(RATE)], RATE, *WAV, tags={"title": "cafe"})
    assert data.count(b"cafe") == 1
    assert len(read(data.replace(b"cafe", "café".encode("latin-1")))) == RATE


def test_joined_mp3s_are_read_whole_or_refused(read):
    bare, faster = (encode([tone(x)], x, *MP3, id3v2_version="0") for x in (RATE, 44_100))
    assert 2 <= len(read(bare + bare)) / RATE < 2.2
    for data in [2 * encode([tone(RATE)], RATE, *MP3), bare + faster]:
        with pytest.raises(SystemExit, match="joined from files"):
            read(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "Invalid data"),
        (b"no sound", "Invalid data"),
        (b"WEBVTT\n\n00:00.000 --> 00:01.000\nHi\n", "it holds no audio"),
        (encode([[0.0]], RATE, *WAV)[:-2], "it holds no audio"),
    ],
    ids=["missing", "empty", "text", "subtitles", "no samples"],
)
def test_a_file_without_audio_is_refused_by_name(data, cause, tmp_path):
    if data is not None:
        (tmp_path / "clip").write_bytes(data)
    with pytest.raises(SystemExit, match=f"Cannot read .*clip: {cause}.* Give a recording"):
        transcribe.read_audio(tmp_path / "clip", RATE)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "hidden_act", "relu"),
        ("config.json", "feat_extract_activation", "relu"),
        ("tokenizer_config.json", "word_delimiter_token", "_"),
    ],
)
def test_a_speech_model_that_is_built_otherwise_is_refused(tmp_path, file, key, value):
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2"}')
    (tmp_path / file).write_text(json.dumps({"model_type": "wav2vec2", key: value}))
    with pytest.raises(SystemExit, match=f"has {key}={value!r}"):
        transcribe.Model(tmp_path)


def test_word_errors_ignore_case_and_punctuation():
    errors, words = transcribe.word_errors(["IT'S A CAT", ""], ["It's the cat!", "Two words."])
    assert (errors.tolist(), words.tolist()) == ([1, 2], [3, 2])


def test_data_parallel_training_learns(capsys):
    data_parallel.train(4000)
    losses = [float(x) for x in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 5
