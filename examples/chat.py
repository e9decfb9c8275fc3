"""A chat model's prompts, stop tokens and settings for sampling, as transformers reads them."""

from typing import NamedTuple

import jinja2
import numpy as np

from examples.pretrained import load_generation_config, load_tokenizer, require

# Generation settings that cannot change the tokens, or that --max-tokens replaces, by prefix.
IGNORED = (
    *("_", "transformers_version", "bos_", "eos_", "pad_", "max_length", "max_new_tokens"),
    *("use_cache", "cache_", "max_cache_len", "compile_", "disable_compile", "prefill_"),
    *("output_", "return_", "length_penalty", "early_stopping", "assistant_", "num_assistant_"),
)
FOR_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# Any other setting must be off: 1 for these, and 0 or empty for any but a token's id.
OFF_AT_ONE = ("num_", "repetition_", "encoder_repetition_", "typical_p", "guidance_scale")


class Sampling(NamedTuple):
    """The defaults are those of transformers with `do_sample`."""

    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_k: int = 50
    """0 is no limit."""
    top_p: float = 1.0


def read_sampling(name, config, overrides):
    """Greedy, unless the model sets `do_sample` or there are `overrides`."""
    given = {key: getattr(config, key) for key in vars(type(config)())} | overrides
    given = {key: x for key, x in given.items() if x is not None}
    sampling = Sampling(**{key: given.pop(key) for key in Sampling._fields if key in given})
    if not (given.pop("do_sample", False) or overrides):
        sampling = sampling._replace(temperature=0)
    ignored = IGNORED if sampling.temperature else IGNORED + FOR_SAMPLING
    for key in (key for key in given if not key.startswith(ignored)):
        off = [1] if key.startswith(OFF_AT_ONE) else [None] if key.endswith("_id") else [0, []]
        require(name, given, **{key: off})
    return sampling


class Chat:
    def __init__(self, name, **sampling):
        self.tokenizer, config = load_tokenizer(name), load_generation_config(name)
        self.sampling = read_sampling(name, config, sampling)
        if not self.tokenizer.chat_template:
            raise SystemExit(f"{name} has no chat_template. Use an instruct model.")

        # The end of a turn is the first added token that the template puts after an answer.
        after = self.render({"user": "Hi", "assistant": "ANSWER"}).split("ANSWER")[1:]
        added = self.tokenizer.added_tokens_decoder
        ends = [i for i in self.encode("".join(after[-1:])) if str(added.get(i, "")).strip()]
        stop = np.hstack([ends[:1], self.tokenizer.eos_token_id, config.eos_token_id])
        self.stop = [int(i) for i in dict.fromkeys(stop) if i is not None]
        """The token that ends a turn, and then any others that end an answer."""

    def render(self, turns, **options):
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (jinja2.TemplateError, ValueError) as error:
            raise SystemExit(f"The model's chat template fails: {error}") from error

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def prompt(self, user, system=None):
        """The token ids of a conversation, up to where the assistant begins."""
        turns = {"system": system, "user": user} if system else {"user": user}
        return self.encode(self.render(turns, add_generation_prompt=True))
