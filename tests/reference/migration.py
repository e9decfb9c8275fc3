"""The tables of docs/migration.md, as code."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/migration.md").read_text()
STORED = Path(__file__).parent / "migration.json"
COMPARED = [
    "Awkward",
    "pandas",
    "polars",
    "jraph",
    "PyTorch Geometric and torch_scatter",
    "TorchRec",
]


def names():
    """What the page's first sample defines."""
    found = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], found)
    return found


def rows(section):
    """The other library's expression and jaxseq's."""
    text = PAGE.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(.*?)` \| `(.*?)` \|", text, re.MULTILINE)


def as_lists(x):
    if hasattr(x, "to_padded_dense"):
        x = x.to_dense()
    if type(x).__module__.startswith("polars"):
        return x.to_list()
    return list(map(as_lists, x)) if isinstance(x, list | tuple) else x.tolist()
