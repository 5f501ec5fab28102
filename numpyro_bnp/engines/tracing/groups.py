"""A recording whose child measures are padded, so that its form no longer tells how many groups or
documents it has.

No row draws from a group that is added. Such a group seats no table, so it changes the posterior of
nothing else. It does lengthen the measure's own sites, which the caller must cut back.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_bnp.core import names
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.engines.tracing.objects import Slot, map_arrays
from numpyro_bnp.engines.tracing.padding import Bound, with_padded_terms
from numpyro_bnp.engines.tracing.recording import Recording, Statement
from numpyro_bnp.engines.tracing.staging import Staged
from numpyro_bnp.ops.padding import padded_groups, padded_size
from numpyro_bnp.types import Arrays, Shape

# The names of groups are padded to a multiple of this many bytes, which few exceed. Speed only.
_NAME_BYTES = 32


class Shapes(NamedTuple):
    """Those of a site that padding has lengthened."""

    true: Shape
    padded: Shape


def _resized(x: Any, shape: Shape, mode: Any = "wrap") -> Any:
    shape = x.shape[: x.ndim - len(shape)] + shape
    if x.shape == shape:
        return x
    kept = np.asarray(x)[tuple(map(slice, shape))]
    added = [(0, size - has) for size, has in zip(shape, kept.shape, strict=True)]
    return np.pad(kept, added, mode)


def resized(arrays: Arrays, shapes: Mapping[str, Shape], mode: str = "wrap") -> Arrays:
    """The arrays, with the last axes of some cut or lengthened to these shapes, on the host.

    :param mode: as for ``np.pad``. By default the added entries repeat the others.
    """
    return arrays | {n: _resized(arrays[n], shapes[n], mode) for n in arrays.keys() & shapes}


class _PaddedChild(NamedTuple):
    """A child measure with more groups."""

    process: Any  #: whose base is indexed by ``parent_groups``
    parent_groups: np.ndarray
    log_weights: Slot  #: a new argument of the recording


def _padded_child(
    staged: Staged, structure: Structure, statement: Statement
) -> _PaddedChild | None:
    """``None`` unless the measure is a leaf in one plate, whose groups differ only in parent."""
    name, process = statement.name, statement.message["process"]
    node, base = structure.nodes[name], process.base
    is_plain = type(base) is Measure and not (base.pool_shape or process.square)
    is_leaf = node.collapsed and not node.has_children
    if not (is_plain and is_leaf and node.uniform and len(node.shape) == 2):
        return None
    # A "/" comes from ``scope``, without which ``measure`` refuses it.
    if "/" in name or not (fixed := staged.fixed({"index": base.index})):
        return None
    groups = np.resize(base.replace(**fixed).groups, padded_groups(node.shape[0]))
    new = staged.code.arguments[0].measures[name][0].with_shape((len(groups), node.shape[1]))
    return _PaddedChild(process.replace(base=base.replace(index=groups)), groups, new)


def _restated(
    staged: Staged, children: Mapping[str, _PaddedChild]
) -> tuple[list[Statement], dict[str, Shapes]]:
    """The statements with these children in place, and the shapes of the groups' names."""

    def as_padded(x: Any) -> Any:
        """A term's measure keeps its index, since the real groups keep their numbers."""
        if not isinstance(x, Measure) or (child := children.get(x.name)) is None:
            return x
        parts = {"group_log_weights": child.log_weights, "parent_groups": child.parent_groups}
        return x.replace(**parts, seating_state=None)

    statements, shapes = [], {}
    for x in staged.code.result:
        if x.message["type"] == "measure" and x.name in children:
            x = Statement(x.name, {"type": "measure", "process": children[x.name].process}, {}, [])
        elif isinstance(x.message.get("fn"), Bound):
            x = map_arrays(lambda array, _: array, x, as_padded)
        elif x.name in map(names.site_of_groups, children):
            text = staged.fixed(x.message["value"])
            shape = padded_groups(len(text)), padded_size(text.shape[1], _NAME_BYTES)
            shapes[x.name] = Shapes(text.shape, shape)
            x = x._replace(message=x.message | {"value": _resized(text, shape)})
        statements.append(x)
    return statements, shapes


def with_padded_groups(
    recording: Recording, structure: Structure, measures: Collection[str]
) -> tuple[Recording, Structure, dict[str, Shapes]]:
    """Give empty groups to those of these measures that can have them.

    None gets any if something other than a padded term reads one of them, be it only a recorded
    site. That reader would see the padding, and its program is for the true size in any case.

    :return: the new recording and structure, and by site the shapes of those that were lengthened.
    """
    staged = recording.staged
    asked = (x for x in staged.code.result if x.message["type"] == "measure" and x.name in measures)
    children = {x.name: child for x in asked if (child := _padded_child(staged, structure, x))}
    statements, shapes = _restated(staged, children)
    (inputs,) = staged.code.arguments
    latents, parts, nodes = dict(inputs.latents), dict(inputs.measures), dict(structure.nodes)
    dropped: list[Slot] = []
    for name, child in children.items():
        node, (log_weights, pools) = nodes[name], parts[name]
        dropped += log_weights, *map(latents.pop, node.weight_sites)
        parts[name] = child.log_weights, pools
        nodes[name] = replace(node, shape=child.log_weights.shape)
        for site in (*node.weight_sites, *node.weight_records):
            true = structure.latents.get(site, node.shape)
            shapes[site] = Shapes(true, (len(child.parent_groups), *true[1:]))
    if not children or staged.reads(statements, dropped, effects=True):
        return recording, structure, {}
    recording = recording.restated(statements, inputs._replace(latents=latents, measures=parts))
    sizes = {n: shapes[n].padded if n in shapes else x for n, x in structure.latents.items()}
    structure = replace(structure, latents=sizes, nodes=nodes)
    # Units that have a group each, as documents do, now add one for each new group.
    sites = [site for site, measure in structure.terms.items() if measure in children]
    return *with_padded_terms(recording, structure, sites), shapes
