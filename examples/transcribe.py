"""Transcribes audio files of different lengths in one ragged batch, with the time of each word.

The model is wav2vec2-base-960h by Facebook AI (Apache 2.0). It normalizes over a clip's whole
length, so padding would change its results. A text file beside a clip, with its name and the suffix
.txt, is taken as the reference for the word error rate.

The default clips are a public-domain LibriVox reading of Jane Austen's Sense and Sensibility, as
cut and transcribed for the tests of CMU's PocketSphinx.
"""

import argparse
import itertools
import math
import re
import sys
from pathlib import Path

import av
import jax
import jax.numpy as jnp
import numpy as np
import pooch

import jaxseq as js

sys.path.insert(0, str(Path(__file__).parent.parent))  # So that it runs as a script, from anywhere.
from examples import pretrained
from examples.pretrained import Layers, gelu, read_json, require

MODEL = "facebook/wav2vec2-base-960h"
SUPPORTED = {
    "model_type": ["wav2vec2"],
    "architectures": [["Wav2Vec2ForCTC"], None],
    "feat_extract_norm": ["group"],
    "adapter_attn_dim": [None],
    **{key: ["gelu"] for key in ("hidden_act", "feat_extract_activation")},
    **{key: [False] for key in ("do_stable_layer_norm", "conv_bias", "add_adapter")},
}
FORMATS = "Give a recording, such as a WAV, FLAC, MP3 or M4A file."
# Before version 19, PyAV refuses a file whose tags are not UTF-8.
LENIENT = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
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


@jax.jit(static_argnames="config")
def wav2vec2(weights, samples, config):
    """From samples `[N]` to the logits `[frames, letters]`."""
    model, r = Layers(weights, config.layer_norm_eps), samples[..., None]
    for i, stride in enumerate(config.conv_stride):
        name = f"feature_extractor.conv_layers.{i}"
        r = js.conv1d(r, weights[f"{name}.conv.weight"].T, stride=stride, padding="valid")
        if i == 0:  # Each feature of each clip is normalized over time.
            scale = jax.lax.rsqrt(js.var(r) + 1e-5) * weights[f"{name}.layer_norm.weight"]
            r = (r - js.broadcast(js.mean(r), r)) * js.broadcast(scale, r)
            r += weights[f"{name}.layer_norm.bias"]
        r = r.map(gelu)
    x = model.norm("feature_projection.layer_norm", r.values)
    x = model.dense("feature_projection.projection", x)

    gain, kernel, bias = (
        weights[f"encoder.pos_conv_embed.conv.{part}"] for part in ("weight_g", "weight_v", "bias")
    )
    kernel *= gain / jnp.linalg.norm(kernel, axis=(0, 1), keepdims=True)
    groups = config.num_conv_pos_embedding_groups
    positions = js.conv1d(r.with_values(x), kernel.T, groups=groups).values + bias
    x = model.norm("encoder.layer_norm", x + gelu(positions))
    for i in range(config.num_hidden_layers):
        x = model.encoder(f"encoder.layers.{i}", BLOCK, x, r, config.num_attention_heads)
    return r.with_values(model.dense("lm_head", x))


def weight_name(stored):
    """torch has had two spellings of weight normalisation."""
    name = stored.removeprefix("wav2vec2.").replace("parametrizations.weight.", "weight_")
    return name.replace("_original0", "_g").replace("_original1", "_v")


class Model:
    def __init__(self, name=MODEL):
        self.config = pretrained.load_config(name, **SUPPORTED)
        # transformers saves another delimiter, but loads "|" all the same.
        require(name, read_json(name, "tokenizer_config.json"), word_delimiter_token=["|"])
        self.features = pretrained.from_pretrained("AutoFeatureExtractor", name)
        self.tokenizer, self.rate = pretrained.load_tokenizer(name), self.features.sampling_rate
        weights = pretrained.read_weights(name, np.float32)
        self.weights = jax.device_put({weight_name(key): x for key, x in weights.items()})

    def logits(self, clips):
        samples = self.features(clips, sampling_rate=self.rate).input_values
        return wav2vec2(self.weights, js.from_list(samples), self.config)

    def words(self, logits):
        """For each clip its words, each with its start and end in seconds."""
        blank, space = self.tokenizer.pad_token_id, self.tokenizer.word_delimiter_token_id
        path = js.ctc_align(logits, js.ctc_decode(logits, blank=blank).labels, blank=blank).labels
        sounds = (path != blank) & (path != space)
        is_new, gaps = path != js.shift(path, fill=blank), js.cumsum(path == space)[sounds]
        frames, letters = (
            js.split(x[sounds], gaps != js.shift(gaps))
            for x in (path.with_values(path.positions), js.where(is_new, path, -1))
        )
        seconds = math.prod(self.config.conv_stride) / self.rate
        times = js.first(frames) * seconds, (js.last(frames) + 1) * seconds
        return [
            [
                (self.tokenizer.decode(word, group_tokens=False), *span)
                for word, *span in zip(*clip, strict=True)
            ]
            for clip in zip(*(x.tolist() for x in (letters[letters >= 0], *times)), strict=True)
        ]


def read_audio(path, rate):
    """Mono samples at that rate, from anything that FFmpeg decodes."""
    # No decoder gives this format, so the resampler checks every frame's rate and channels.
    resampler, parts = av.AudioResampler("dblp", rate=rate), []
    try:
        with av.open(f"file:{path}", **LENIENT) as file:
            frames = file.decode(audio=0) if file.streams.audio else []
            for frame in itertools.chain(frames, [None]):  # None flushes the resampler.
                parts += [part.to_ndarray() for part in resampler.resample(frame)]
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        fix = "It is damaged, or joined from files: give those instead." if parts else FORMATS
        raise SystemExit(f"Cannot read {path}: {str(cause).rstrip('.')}. {fix}") from error
    if not parts:
        raise SystemExit(f"Cannot read {path}: it holds no audio. {FORMATS}")
    channels = np.hstack(parts)
    # A channel of the opposite polarity would cancel the others.
    loudest = channels[channels.var(1).argmax()]
    signs = np.where(channels @ (loudest - loudest.mean()) < 0, -1, 1)
    return np.float32(signs @ channels / len(channels))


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
    paths, model = options.files or default_clips(), Model(options.model)
    clips = [read_audio(path, model.rate) for path in paths]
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
