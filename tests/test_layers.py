"""Imports run one way, so that a new model or family needs no change to an engine."""

import ast

import pytest
from helpers import ROOT

PACKAGE = ROOT / "numpyro_bnp"
#: What each layer may import, besides itself. Any other part of the package may import anything.
ALLOWED = {
    "runtime": [],
    "ops": ["runtime"],
    "core": ["runtime", "ops"],
    "families": ["runtime", "ops", "core"],
    "engines": ["runtime", "ops", "core"],
    "models": ["runtime", "ops", "core", "families", "models.sticks", "models.mixture"],
}
#: The folders of models that extend another.
EXTENDS = {"models.sticks": ["models.discounted"], "models.hsmm": ["models.hmm"]}


def imports(source):
    """The dotted name of everything imported, even within a function or only for type checks."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Write imports in full."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def forbidden(folders, source):
    """The imports that a file in these nested ``folders`` may not have."""
    layer = folders[0]
    own = ".".join(folders[:2]) if layer == "models" else layer
    allowed = tuple(
        f"numpyro_bnp.{name}." for name in [own, *ALLOWED[layer], *EXTENDS.get(own, [])]
    )
    names = [f"{name}." for name in imports(source)]
    found = [n for n in names if n.startswith("numpyro_bnp.") and not n.startswith(allowed)]
    if layer == "ops":
        found += [name for name in names if name.startswith("numpyro.")]
    if layer == "engines":
        others = {"gibbs", "variational"} - set(folders)
        found += [n for n in names if any(f"engines.{other}." in n for other in others)]
    return found


@pytest.mark.parametrize("layer", ALLOWED)
def test_a_layer_imports_only_from_earlier_ones(layer):
    paths = [p for p in (PACKAGE / layer).rglob("*.py") if "answers" not in str(p)]
    found = {p: forbidden(p.relative_to(PACKAGE).parent.parts, p.read_text()) for p in paths}
    assert paths and not {path: names for path, names in found.items() if names}


@pytest.mark.parametrize(
    ("folders", "source"),
    [
        (("engines",), "from numpyro_bnp.models.mixture import term"),
        (("engines",), "from numpyro_bnp import families"),
        (("engines", "gibbs"), "from numpyro_bnp.engines.variational import state"),
        (("models", "hmm"), "def f():\n    import numpyro_bnp.engines.program"),
        (("models", "hmm"), "from numpyro_bnp.models import topics"),
        (("core",), "import numpyro_bnp as bnp"),
        (("ops",), "import numpyro"),
    ],
)
def test_a_wrong_import_is_found(folders, source):
    assert forbidden(folders, source)
