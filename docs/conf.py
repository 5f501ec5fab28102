"""Sphinx settings. Each page's ``python`` blocks run in order, as the cells of a notebook.

With the tag ``quick``, each ``bnp.fit`` stops after about a hundred sweeps. That shows that the
code runs, but the output is not that of converged chains.
"""

import os
from pathlib import Path

import numpyro_bnp

project, release, copyright = "numpyro_bnp", numpyro_bnp.__version__, "the numpyro_bnp authors"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinxcontrib.bibtex"]
html_theme, html_title = "furo", project
html_static_path = html_css_files = ["style.css"]
myst_heading_anchors, myst_enable_extensions = 3, ["dollarmath"]
autodoc_member_order, autodoc_typehints = "bysource", "none"
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"
bibtex_bibfiles, bibtex_reference_style = ["references.bib"], "author_year"

quick = "quick" in tags  # noqa: F821
os.environ |= {"MPLBACKEND": "module://matplotlib_inline.backend_inline", "TQDM_DISABLE": "1"}
os.environ["PYTHONWARNINGS"] = "ignore:IProgress"  # tqdm asks every notebook for ipywidgets
nb_custom_formats = {".md": ["jupytext.reads", {"fmt": "md"}]}
nb_execution_mode, nb_execution_timeout = "force", 900  # parallel readers race to make a "cache"
nb_execution_raise_on_error = nb_execution_in_temp = nb_merge_streams = True
DOCS = Path(__file__).parent
nb_execution_excludepatterns = [
    str(page) for page in DOCS.rglob("*.md") if "```python" not in page.read_text()
]
nb_output_stderr = "remove" if quick else "warn"  # a page must not hide a warning from its reader

HEADER = """---
jupyter:
  kernelspec: {{name: python3, display_name: Python, language: python}}
---
```python tags=["remove-cell"]
{}
```
"""
# The run is limited by sweeps and not by seconds, so that it is the same on a slow machine.
SHORTEN = """
import numpyro_bnp as bnp
def short_fit(key, model, *args, fit=bnp.fit, **options):
    kernel = bnp.AutoGibbs(model, split_merge=0, verbose=False)  # which compiles sooner
    return fit(key, model, *args, kernel=kernel, num_samples=40, ess=1, r_hat=100, max_sweeps=100)
bnp.fit = short_fit"""


def _make_a_notebook(app, name, source):
    if "```python" in source[0]:
        source[0] = HEADER.format(SHORTEN if quick else "") + source[0]


def setup(app):
    app.connect("source-read", _make_a_notebook)
