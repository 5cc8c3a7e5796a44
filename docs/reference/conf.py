"""Sphinx's settings for the API reference, which `make docs` generates from the docstrings."""

import re

project = "tensight"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"  # the docstrings put code in single backticks
autodoc_default_options = {"members": True, "inherited-members": "tuple, BaseException"}
autodoc_typehints = "none"  # the array aliases expand to several lines each, and `Args` gives the types
smartquotes = False  # quoted options are Python strings
toc_object_entries_show_parents = "hide"


def _escape(app, what, name, value, options, lines):
    """reStructuredText would misread a suffix on code, as in `Array`s, and the star of a shape's *spatial."""
    for number, line in enumerate(lines):
        line = re.sub(r"(`[\w.]+`)(?=\w)", r"\1\\ ", line)
        lines[number] = line.replace("*spatial", r"\*spatial")


def setup(app):
    app.connect("autodoc-process-docstring", _escape)
