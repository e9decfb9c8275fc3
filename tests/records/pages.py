"""The manual's index and reference, from the records. Run as a program, it writes the index."""

import inspect
import re
from pathlib import Path

import jaxseq as js
from tests.records import FAMILIES

INDEX = Path(__file__).parents[2] / "docs/api.md"
_INTRODUCTION = """\
# Functions by task

`r` is a batch of B sequences with values `[N, ...]`. `help(js.name)` gives a function's options,
shapes and an example, as does the [full reference](reference.md) that `make docs` builds. Functions
marked *host* cannot be traced. `make api` writes this page from the docstrings.
"""


def _heading(family):
    return f"\n## {family.__doc__.rstrip('.')}\n\n"


def _row(record):
    value = getattr(js, record.name)
    call = record.name
    if not isinstance(value, type):
        parameters = inspect.signature(value).parameters.values()
        spelling = {"VAR_POSITIONAL": "*{}", "KEYWORD_ONLY": "{}="}
        required = (p for p in parameters if p.default is p.empty)
        call += f"({', '.join(spelling.get(p.kind.name, '{}').format(p.name) for p in required)})"
    summary = re.split(r"\.(?:$| (?=[A-Z]))", value.__doc__.splitlines()[0])[0]
    return f"| `{call}` | {summary}{'; *host*' * record.host} |\n"


def index():
    table = "| name | does |\n| --- | --- |\n"
    sections = (_heading(x) + table + "".join(map(_row, x.RECORDS)) for x in FAMILIES)
    return _INTRODUCTION + "".join(sections)


def _directive(record):
    value = getattr(js, record.name)
    if not isinstance(value, type):
        return f".. autofunction:: {record.name}\n"
    members = "   :members:\n   :inherited-members:\n" * (not issubclass(value, tuple))
    indexing = "   :special-members: __getitem__\n" * (value is js.Ragged)
    return f".. autoclass:: {record.name}\n{members}{indexing}"


def reference():
    return "".join(
        f"{_heading(x)}```{{eval-rst}}\n{''.join(map(_directive, x.RECORDS))}```\n"
        for x in FAMILIES
    )


if __name__ == "__main__":
    INDEX.write_text(index(), encoding="utf-8")
