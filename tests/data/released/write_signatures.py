"""Wrote ``signatures.json``: each name that the released manual shows, with its parameters.

Run it with the folder of a checkout of commit 8c3c86d, and with that package on the path.

    PYTHONPATH=release:tests python tests/data/released/write_signatures.py release
"""

import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

import released
from sphinx.pycode import ModuleAnalyzer

DIRECTIVE = re.compile(r"auto(\w+):: ([\w.]+)(\(\))?((?:\n +:.*)*)")


def documented_members(cls):
    """Those that autodoc shows, and the fields of a record."""
    comments = ModuleAnalyzer.for_module(cls.__module__).find_attr_docs()
    names = [name for owner, name in comments if owner == cls.__name__]
    names += cls._fields if issubclass(cls, tuple) else getattr(cls, "__dataclass_fields__", ())
    for name, member in vars(cls).items():
        if (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__:
            names.append(name)
    return [name for name in names if not name.startswith("_")]


def members(cls, options):
    if not inspect.isclass(cls) or not (listed := re.search(":members:(.*)", options)):
        return []
    owners = cls.__mro__ if ":inherited-members:" in options else [cls]
    ours = [owner for owner in owners if owner.__module__.startswith("numpyro_bnp")]
    return re.findall(r"\w+", listed[1]) or [x for c in ours for x in documented_members(c)]


def signature(owner, name):
    value = getattr(pkgutil.resolve_name(owner), name, None)
    return released.parameters(value) if callable(value) else None


def signatures(manual):
    found = {}
    for kind, name, hides_signature, options in DIRECTIVE.findall(manual):
        shown = [name]
        if kind == "module":
            shown = [f"{name}.{x}" for x in pkgutil.resolve_name(name).__all__]
        for owner in shown:
            found[owner] = None if hides_signature else signature(*owner.rsplit(".", 1))
            for member in members(pkgutil.resolve_name(owner), options):
                found[f"{owner}.{member}"] = signature(owner, member)
    return found


if __name__ == "__main__":
    pages = Path(sys.argv[1], "docs/reference").glob("*.rst")
    found = signatures("\n".join(page.read_text() for page in pages))
    lines = (f"{json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found))
    (released.FOLDER / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
