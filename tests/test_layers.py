"""Imports run one way, in the order that the architecture page gives."""

import ast
import re

from helpers import ROOT


def test_each_layer_imports_only_from_earlier_ones():
    page = (ROOT / "docs/architecture.md").read_text()
    cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    order = re.findall(r"`(\w+)(?:/|\.py)`", cells)
    for path in (ROOT / "numpyro_bnp").rglob("[a-z]*.py"):
        layer = path.relative_to(ROOT).with_suffix("").parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("numpyro_bnp"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert order.index(name) <= order.index(layer), f"{path.name} imports {name}"
