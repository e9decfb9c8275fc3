"""The example in every public docstring, and the index that is made of the docstrings."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.records import pages
from tests.selection import needs_of


def docstrings():
    for name in js.__all__:
        value = getattr(js, name)
        yield name, value.__doc__
        for member, method in inspect.getmembers(value) if isinstance(value, type) else ():
            if inspect.isroutine(method) and ">>>" in (method.__doc__ or ""):
                yield f"{name}.{member}", method.__doc__


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=name, marks=[pytest.mark.needs(x) for x in needs_of(text)])
        for name, text in docstrings()
    ],
)
def test_the_example_runs(text):
    names = {"jax": jax, "jnp": jnp, "js": js, "np": np}
    example = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(example)
    assert attempted
    assert not failed


def test_the_index_is_current():
    assert pages.INDEX.read_text(encoding="utf-8") == pages.index(), "Run make api."
