"""Every code sample in the README and the manual."""

import doctest
import functools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.reference import migration, write_linear_layers
from tests.selection import needs_of
from tests.support import assert_close, assert_trees_close, normal

pytestmark = pytest.mark.usefixtures("unoptimized")

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if re.search("```(python|pycon)", page.read_text())
]


@functools.cache
def samples_of(page):
    """Runs them, and returns the names that they define."""
    text, names = page.read_text(), {"__name__": "sample"}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for language, code in re.findall(r"```(python|pycon)\n(.*?)```", text, re.DOTALL):
        for module in needs_of(code):  # The samples before this one have run.
            pytest.importorskip(module, exc_type=ImportError)
        if language == "python":
            exec(code, names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert runner.run(test, clear_globs=False).failed == 0
            names = test.globs
    return names


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.needs()] * bool(needs_of(page.read_text())))
        for page in PAGES
    ],
    ids=lambda page: page.name,
)
def test_samples_run(page):
    assert len(samples_of(page)) > 2


def test_the_worked_example_of_a_new_op_can_be_followed(tmp_path):
    """Makes its edits in a copy of the project, and runs the tests that it names."""
    for name in ["jaxseq", "tests", "docs"]:
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ["conftest.py", "pyproject.toml", "workloads.py"]:
        shutil.copy(ROOT / name, tmp_path)
    edits = re.findall(
        r"```py\n# (\S+)\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.S
    )
    *ops, (init_file, export), (record_file, record) = edits
    for file, code in ops:
        (tmp_path / file).write_text(code)

    def insert(file, marker, text):
        old = (tmp_path / file).read_text()
        assert old.count(marker) == 1
        (tmp_path / file).write_text(old.replace(marker, marker + text))

    imports, names = export.split("# ... and in __all__:\n")
    insert(init_file, "from jaxseq import _methods, _pickles\n", imports)
    insert(init_file, "__all__ = [\n", names)
    insert(record_file, "import jaxseq as js\n", "from tests.records.record import per_sequence\n")
    insert(record_file, "RECORDS = [\n", record)

    def run(*args):
        done = subprocess.run(
            [sys.executable, "-m", *args], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("tests.records.pages")
    assert "| `roll(r, n)` |" in (tmp_path / "docs/api.md").read_text()
    files = ["tests/contracts", "tests/test_docstrings.py"]
    selected = "((roll or weighted_sum) and not tpu and not gpu) or has_one_record"
    output = run("pytest", "-q", "-k", selected, *files)
    assert int(re.search(r"(\d+) passed", output)[1]) > 50


def defined_in(page, name):
    """A function of the manual, without running the samples around it."""
    names = {"jax": jax, "jnp": jnp, "js": js}
    for source in re.findall(r"^def .*?\n(?=\n\n|```)", (ROOT / page).read_text(), re.S | re.M):
        exec(source, names)
    return names[name]


def test_the_flax_adapter_passes_on_or_refuses_every_option():
    adapter, key = defined_in("docs/attention.md", "ragged_attention"), jax.random.key(0)
    x = js.from_lengths(normal(9, 8), [5, 4])
    layer = nn.MultiHeadAttention(2, dropout_rate=0.5, attention_fn=adapter)
    weights = layer.init(key, x.values, mask=x, deterministic=True)
    kept, dropped = (
        layer.apply(weights, x.values, mask=x, deterministic=flag, rngs={"dropout": key})
        for flag in (True, False)
    )
    assert np.abs(kept - dropped).max() > 0.1
    q = normal(9, 2, 4)
    expected = jax.nn.dot_product_attention(*[q[5:]] * 3, is_causal=True)
    assert_close(adapter(q, q, q, mask=x, is_causal=True)[5:], expected)
    with pytest.raises(TypeError, match="bias"):
        adapter(q, q, q, mask=x, bias=np.ones((9, 9)))
    with pytest.raises(TypeError, match="module"):
        layer.apply(weights, x.values, mask=x, deterministic=True, sow_weights=True)


def test_parts_without_a_key_merge_to_zero():
    merge = defined_in("docs/attention.md", "merge")
    nothing, part = (np.zeros((1, 2)), np.full(1, -np.inf)), (normal(1, 2), normal(1))
    assert_trees_close(merge(nothing, nothing), nothing)
    assert_trees_close(merge(merge(nothing, nothing), part), part)
    grads = jax.grad(lambda x: merge(merge(x, x), part)[0].sum())(nothing)
    assert all(np.isfinite(x).all() for x in grads)


@pytest.mark.parametrize("name", ["mamba2", "gated_delta_net"])
def test_the_linear_layers_give_what_transformers_gives(name):
    stored = json.loads(write_linear_layers.STORED.read_bytes())
    layer = defined_in("docs/linear-attention.md", name)
    weights = {key: np.float32(x) for key, x in stored[name]["weights"].items()}

    def loss(values):
        x = js.from_lengths(jnp.pad(values, [(0, 9), (0, 0)]), write_linear_layers.LENGTHS)
        out = layer(weights, x)[1].values[:-9]
        return jnp.sin(out).sum(), out

    gradient, out = jax.jit(jax.grad(loss, has_aux=True))(np.float32(stored["x"]))
    assert_close(out, stored[name]["out"], 2e-5)
    assert_close(gradient, stored[name]["gradient"], 2e-4)


def test_beam_search_on_pages_equals_one_that_reads_every_text_anew():
    names, prompt = samples_of(ROOT / "docs/language-models.md"), [5, 1, 9]
    beams = [(0.0, prompt)]
    for _ in range(4):
        scores = jax.nn.log_softmax(names["from_scratch"](*(text for _, text in beams))).tolist()
        longer = [
            (total + score, [*text, token])
            for (total, text), row in zip(beams, scores, strict=True)
            for token, score in enumerate(row)
        ]
        beams = sorted(longer, reverse=True)[:3]
    assert names["texts"].tolist() == [text[3:] for _, text in beams]
    assert_close(names["totals"], [total for total, _ in beams])


def test_every_call_in_the_migration_tables_runs():
    rows = re.findall(r"^\| (?!---).*\n(?!\| ---)", migration.PAGE, re.MULTILINE)
    names = migration.names()
    assert len(rows) > 60
    for row in rows:
        calls = re.findall(r"`(.*?)`", row.split("|")[2])
        assert calls, row
        for call in calls:
            if not call.isidentifier():  # The name of an op or of an argument, in a remark.
                eval(call, names)


@pytest.mark.parametrize("section", migration.COMPARED)
def test_migrated_calls_give_what_the_other_library_does(section):
    stored, names = json.loads(migration.STORED.read_bytes()), migration.names()
    assert len(migration.rows(section)) > 5
    for theirs, ours in migration.rows(section):
        got, shape = jax.tree.flatten(migration.as_lists(eval(ours, names)))
        assert shape == jax.tree.structure(stored[theirs]), ours
        np.testing.assert_allclose(got, jax.tree.leaves(stored[theirs]), atol=1e-5, err_msg=ours)


def test_importing_starts_no_backend_and_no_optional_library():
    code = (
        "import sys, jax; before = {name.split('.')[0] for name in sys.modules}; import jaxseq;"
        "jax.config.update('jax_num_cpu_devices', 3);"  # Refused once a backend exists.
        "print({name.split('.')[0] for name in sys.modules} - before - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'jaxseq'}\n"
