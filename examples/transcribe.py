"""Transcribes audio files of different lengths in one ragged batch, with the time of each word.

The model is wav2vec2-base-960h by Facebook AI (Apache 2.0). It normalizes over a clip's whole
length, so padding would change its results. A text file beside a clip, with its name and the suffix
.txt, is taken as the reference for the word error rate.

The default clips are a public-domain LibriVox reading of Jane Austen's Sense and Sensibility, as
cut and transcribed for the tests of CMU's PocketSphinx.
"""

import argparse
import json
import math
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pooch
import soundfile
import soxr

import jaxseq as js

sys.path.insert(0, str(Path(__file__).parent.parent))  # So that it runs as a script, from anywhere.
from examples.pretrained import Layers, gelu, locate, read_settings, read_weights, require

MODEL, RATE = "facebook/wav2vec2-base-960h", 16_000
FILES = ["config.json", "model.safetensors", "vocab.json"]
CLIPS = (
    "https://files.pythonhosted.org/packages/ce/89/23e37c19bf30f0570088b7c4b548a6"
    "66ca94331a6aa5a59b34402becc2d5/pocketsphinx-5.0.4.tar.gz"
)
CLIPS_HASH = "sha256:17d2971e998490def9554b6ba41886708422af5b4ae888723b1b077aab0fe8d4"
BLOCK = [
    *(f"attention.{part}_proj" for part in ("q", "k", "v", "out")),
    *("layer_norm", "feed_forward.intermediate_dense", "feed_forward.output_dense"),
    "final_layer_norm",
]


def standardise(r, epsilon):
    """Each feature of each sequence, over time."""
    return (r - js.broadcast(js.mean(r), r)) * js.broadcast(jax.lax.rsqrt(js.var(r) + epsilon), r)


@jax.jit(static_argnames=["strides", "groups", "layers", "heads", "epsilon"])
def wav2vec2(weights, samples, *, strides, groups, layers, heads, epsilon):
    """From samples `[N]` to the logits `[frames, letters]`."""
    model, r = Layers(weights, epsilon), standardise(samples[..., None], 1e-7)
    for i, stride in enumerate(strides):
        name = f"feature_extractor.conv_layers.{i}"
        r = js.conv1d(r, weights[f"{name}.conv.weight"].T, stride=stride, padding="valid")
        if i == 0:
            r = standardise(r, 1e-5) * weights[f"{name}.layer_norm.weight"]
            r += weights[f"{name}.layer_norm.bias"]
        r = r.map(gelu)
    x = model.norm("feature_projection.layer_norm", r.values)
    x = model.dense("feature_projection.projection", x)

    gain, kernel, bias = (
        weights[f"encoder.pos_conv_embed.conv.{part}"] for part in ("weight_g", "weight_v", "bias")
    )
    kernel *= gain / jnp.linalg.norm(kernel, axis=(0, 1), keepdims=True)
    positions = js.conv1d(r.with_values(x), kernel.T, groups=groups).values + bias
    x = model.norm("encoder.layer_norm", x + gelu(positions))
    for i in range(layers):
        x = model.encoder(f"encoder.layers.{i}", BLOCK, x, r, heads)
    return r.with_values(model.dense("lm_head", x))


def check_settings(name, config):
    of_features, of_processor, of_tokenizer = read_settings(
        name, ["preprocessor_config.json", "processor_config.json", "tokenizer_config.json"]
    )
    require(name, config, model_type=["wav2vec2"], architectures=[["Wav2Vec2ForCTC"], None])
    require(name, config, hidden_act=["gelu"], feat_extract_activation=["gelu"])
    require(name, config, feat_extract_norm=["group"], do_stable_layer_norm=[False])
    require(name, config, conv_bias=[False], add_adapter=[False], adapter_attn_dim=[None])
    for settings in (of_features, of_processor.get("feature_extractor", {})):
        require(name, settings, do_normalize=[True], sampling_rate=[RATE])
    require(name, of_tokenizer, word_delimiter_token=["|"])


def weight_name(stored):
    """torch has had two spellings of weight normalisation."""
    name = stored.removeprefix("wav2vec2.").replace("parametrizations.weight.", "weight_")
    return name.replace("_original0", "_g").replace("_original1", "_v")


class Model:
    def __init__(self, name=MODEL):
        config_path, weights_path, letters_path = locate(name, FILES)
        config = json.loads(config_path.read_bytes())
        check_settings(name, config)
        self.weights = {weight_name(key): x for key, x in read_weights(weights_path).items()}
        self.letters = {i: letter for letter, i in json.loads(letters_path.read_bytes()).items()}
        self.blank, self.frame_seconds = (
            config["pad_token_id"],
            math.prod(config["conv_stride"]) / RATE,
        )
        self.shape = {
            "strides": tuple(config["conv_stride"]),
            "groups": config["num_conv_pos_embedding_groups"],
            "layers": config["num_hidden_layers"],
            "heads": config["num_attention_heads"],
            "epsilon": config["layer_norm_eps"],
        }

    def logits(self, clips):
        return wav2vec2(self.weights, js.from_list(clips), **self.shape)

    def words(self, logits):
        """For each clip its words, each with its start and end in seconds."""
        labels = js.ctc_decode(logits, blank=self.blank).labels
        path = js.ctc_align(logits, labels, blank=self.blank).labels
        (space,) = (i for i, letter in self.letters.items() if letter == "|")
        sounds = (path != self.blank) & (path != space)
        is_new, gaps = path != js.shift(path, fill=self.blank), js.cumsum(path == space)[sounds]
        frames, letters = (
            js.split(x[sounds], gaps != js.shift(gaps))
            for x in (path.with_values(path.positions), js.where(is_new, path, -1))
        )
        times = js.first(frames) * self.frame_seconds, (js.last(frames) + 1) * self.frame_seconds
        return [
            [
                ("".join(map(self.letters.get, word)), *span)
                for word, *span in zip(*clip, strict=True)
            ]
            for clip in zip(*(x.tolist() for x in (letters[letters >= 0], *times)), strict=True)
        ]


def read_audio(path):
    """Mono samples at the model's rate."""
    try:
        with open(path, "rb") as file:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, soundfile.LibsndfileError) as error:
        cause = getattr(error, "error_string", None) or error.strerror
        raise SystemExit(
            f"Cannot read {path}: {cause} Give a WAV, FLAC, Ogg or MP3 file."
        ) from error
    return soxr.resample(samples.mean(1), rate, RATE)


def default_clips():
    unpack = pooch.Untar(members=["pocketsphinx-5.0.4/test/data/librivox"])
    try:
        files = pooch.retrieve(CLIPS, CLIPS_HASH, processor=unpack)
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"Cannot download the default clips: {error}\nName some audio files."
        ) from error
    return sorted(path for path in map(Path, files) if path.suffix == ".wav")


def word_errors(texts, references):
    """The edits in each text, and the words in its reference. Case and punctuation do not count."""
    numbers = {}

    def numbered(text):
        words = re.findall(
            r"\w+(?:'\w+)*", text.upper().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        )
        return [numbers.setdefault(word, len(numbers)) for word in words]

    ours, theirs = (js.from_list(map(numbered, side)) for side in (texts, references))
    return js.edit_distance(ours, theirs), theirs.lengths


def read_reference(path):
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SystemExit(f"Cannot read {path}: {error}. Save it as UTF-8.") from error


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="by default, five clips of a novel")
    parser.add_argument("--model", default=MODEL, metavar="NAME_OR_FOLDER", help="%(default)s")
    options = parser.parse_args(arguments)
    paths = options.files or default_clips()
    clips, model = list(map(read_audio, paths)), Model(options.model)
    texts, references = [], []
    for path, words in zip(paths, model.words(model.logits(clips)), strict=True):
        text = " ".join(word for word, *_ in words)
        print(f"{path.name}: {text}")
        for word, start, end in words:
            print(f"  {start:6.2f} {end:6.2f}  {word}")
        if path.with_suffix(".txt").is_file():
            texts.append(text)
            references.append(read_reference(path.with_suffix(".txt")))
    errors, words = (int(x.sum()) for x in word_errors(texts, references))
    if words:
        print(
            f"word error rate: {errors / words:.1%} ({errors} of {words} words, {len(texts)} clips)"
        )


if __name__ == "__main__":
    main()
