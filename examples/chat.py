"""A chat model's tokenizer, template and settings for sampling."""

import datetime
import json
from typing import NamedTuple

import jinja2.sandbox
from tokenizers import Tokenizer

from examples.pretrained import locate, read_optional, require

# Of generation_config.json. Beside these and `Sampling`, every setting must be off.
KNOWN = [
    *("do_sample", "bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("use_cache", "cache_implementation", "transformers_version", "_from_model_config"),
]
NEUTRAL = {"repetition_penalty": 1, "length_penalty": 1, "typical_p": 1, "num_beams": 1}


class Sampling(NamedTuple):
    """The defaults are those that SmolLM2's model card suggests, with transformers' `top_k`."""

    temperature: float = 0.2
    """0 always takes the likeliest token."""
    top_k: int = 50
    """0 is no limit."""
    top_p: float = 0.9


def refuse(message):
    raise SystemExit(f"The chat template says: {message}")


class Chat:
    def __init__(self, name):
        self.tokenizer = Tokenizer.from_file(str(*locate(name, ["tokenizer.json"])))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        files = ["config.json", "generation_config.json", "tokenizer_config.json"]
        source, *texts = read_optional(name, ["chat_template.jinja", *files])
        of_model, given, of_tokenizer = (json.loads(text or "{}") for text in texts)

        others = given.keys() - {*Sampling._fields, *KNOWN}
        require(name, given, **{key: [None, NEUTRAL.get(key, 0)] for key in sorted(others)})
        chosen = {key: given[key] for key in Sampling._fields if given.get(key) is not None}
        self.sampling = Sampling(**chosen)
        if given.get("do_sample") is False:
            self.sampling = self.sampling._replace(temperature=0.0)
        stop = {**of_model, **given}.get("eos_token_id")
        self.stop = stop if isinstance(stop, list) else [] if stop is None else [stop]

        if not isinstance(source := source or of_tokenizer.get("chat_template"), str):
            raise SystemExit(f"{name} has no chat_template, or several. Use an instruct model.")
        # The template is the model's own code, so it runs in a sandbox, as in transformers.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        names = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in of_tokenizer.items()
            if key.endswith("_token") and token
        }
        names |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
        self.template = environment.from_string(source, names)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, user, system=None):
        """The token ids of a conversation, up to where the assistant begins."""
        turns = [("system", system)] * bool(system) + [("user", user)]
        messages = [{"role": role, "content": content} for role, content in turns]
        return self.encode(self.template.render(messages=messages, add_generation_prompt=True))
