"""No files import each other in a circle, and no two classes share a name."""

import ast
from collections import defaultdict

import numpy as np
from helpers import ROOT
from scipy.sparse.csgraph import connected_components


def sources():
    """The text of each of the package's modules, by its dotted name."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): (
            path.read_text()
        )
        for path in sorted((ROOT / "numpyro_bnp").rglob("*.py"))
    }


def imported(source, modules):
    """The ``modules`` that a source imports, even within a function or only for type checks."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in modules else node.module


def circles(modules):
    """Each group of modules that all reach one another by imports."""
    imports = [set(imported(source, modules)) for source in modules.values()]
    edges = np.array([[name in found for name in modules] for found in imports])
    count, group = connected_components(edges, connection="strong")
    groups = [np.array(list(modules))[group == i].tolist() for i in range(count)]
    return [names for names in groups if len(names) > 1]


def test_no_files_import_each_other_in_a_circle():
    assert circles(sources()) == []


def test_a_circle_is_found_through_type_checks_and_functions():
    modules = {
        "p.a": "if TYPE_CHECKING:\n    from p.b import B",
        "p.b": "def f():\n    from p import c",
        "p.c": "import p.a",
        "p.d": "import p.a",
    }
    assert circles(modules) == [["p.a", "p.b", "p.c"]]


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, source in sources().items():
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}
