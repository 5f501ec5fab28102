"""Sphinx settings. Each page's ``python`` blocks run in order, as the cells of a notebook."""

import os

import numpyro_bnp

project, release, copyright = "numpyro_bnp", numpyro_bnp.__version__, "the numpyro_bnp authors"
extensions = ["myst_nb", "sphinx.ext.autodoc"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_member_order, autodoc_typehints = "bysource", "none"
autodoc_inherit_docstrings = False

os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
nb_custom_formats = {".md": ["jupytext.reads", {"fmt": "md"}]}
nb_execution_mode, nb_execution_timeout = "force", 900  # parallel readers race to make a "cache"
nb_execution_raise_on_error = nb_execution_in_temp = nb_merge_streams = True
nb_output_stderr = "remove"  # progress bars


def _name_the_kernel(app, name, source):
    spec = "{name: python3, display_name: Python, language: python}"
    if app.env.doc2path(name).suffix == ".md":
        source[0] = f"---\njupyter:\n  kernelspec: {spec}\n---\n{source[0]}"


def setup(app):
    app.connect("source-read", _name_the_kernel)
