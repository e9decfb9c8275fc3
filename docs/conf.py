"""Sphinx settings. Build with: make docs."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

project = "jaxseq"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["**/.ipynb_checkpoints"]
html_theme = "furo"
html_title = "jaxseq"
html_show_copyright = False

default_role = "literal"  # Docstrings quote code as Markdown does.
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
myst_heading_anchors = 3

nb_execution_mode = "force"
nb_execution_raise_on_error = True
nb_execution_timeout = 600
nb_execution_excludepatterns = ["conformer.ipynb"]  # It downloads its data, and trains for minutes.


def _fill_reference(app, name, source):
    if name == "reference":
        from tests.records import pages

        source[0] += pages.reference()


def setup(app):
    app.connect("source-read", _fill_reference)
