"""A product of families, each over its own columns of a row."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.product import Block, Product, join
from numpyro_bnp.core.protocols.family import Atoms, Family
from numpyro_bnp.core.protocols.hyperprior import Hyperprior
from numpyro_bnp.core.protocols.predictor import Predictor
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.types import Arrays, AtomsByRows, PerAtom, PerRow, PyTree, Scalar, Shape


def _rows_of(block: Block, rows: Rows, takes_covariates: bool) -> tuple[Rows, Any]:
    """A block's own rows, and which of those have a value. A single row may have no leading axis.

    ``rows.gaps``, if given, has an entry for each block with partly missing rows, and for no other.
    """
    own = Rows(block.take(rows.value), rows.covariates if takes_covariates else None)
    if rows.missing is None:
        return own, True
    missing = block.take(rows.missing)
    if block.scalar:
        return own, ~missing
    if rows.gaps is None:
        own = own._replace(missing=missing)
    elif block.name in rows.gaps:
        own = own._replace(missing=missing, gaps=rows.gaps[block.name])
    return own, ~missing.all(-1)


def _own(block: Block, named: Arrays) -> Arrays:
    """The entries that begin with a block's name, without it."""
    prefix = f"{block.name}_"
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}


def _prefixed(block: Block, named: Arrays) -> Arrays:
    return {f"{block.name}_{name}": x for name, x in named.items()}


def _sampler(block: Block, sample: Sample) -> Sample:
    return lambda suffix, law: sample(f"{block.name}_{suffix}", law)


class ProductFamily(Family, Hyperprior):
    """Given its label, a row's blocks of columns are independent. Every method sums over them.

    A part may be a :class:`Hyperprior`, which :meth:`family` turns into a family.
    """

    def __init__(self, blocks: tuple[Block, ...], parts: tuple[Any, ...]) -> None:
        self.blocks, self.parts = blocks, parts

    def _items(self) -> Iterator[tuple[Block, Any]]:
        return zip(self.blocks, self.parts, strict=True)

    def _with_rows(self, rows: Rows) -> Iterator[tuple[Block, Any, Rows, Any]]:
        return ((b, part, *_rows_of(b, rows, part.takes_covariates)) for b, part in self._items())

    # As a pytree.

    def _children(self) -> tuple[str, ...]:
        return "parts", "earlier_default"

    def arrays(self) -> Arrays:
        return {n: x for b, part in self._items() for n, x in _prefixed(b, part.arrays()).items()}

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(*(part.batch_shape for part in self.parts))

    def expand(self, batch_shape: Shape, trailing: Shape = ()) -> Self:
        parts = tuple(part.expand(batch_shape, trailing) for part in self.parts)
        return self.replace(parts=parts, earlier_default=None)

    # As a hyperprior.

    @property
    def coordinate_sites(self) -> tuple[str, ...]:  # type: ignore[override]
        learned = [(block, part) for block, part in self._items() if isinstance(part, Hyperprior)]
        return tuple(f"{b.name}_{site}" for b, part in learned for site in part.coordinate_sites)

    def family(self, sample: Sample) -> Self:
        parts = (
            part.family(_sampler(block, sample)) if isinstance(part, Hyperprior) else part
            for block, part in self._items()
        )
        return self.replace(parts=tuple(parts), earlier_default=None)

    def _learners(self, values: Arrays, statistics: PyTree) -> Iterator[tuple[Block, Any, tuple]]:
        for block, part in self._items():
            if isinstance(part, Hyperprior):
                yield block, part, (_own(block, values), statistics[block.name])

    def redraw(self, keys: Keys, values: Arrays, statistics: PyTree, occupied: Array) -> Arrays:
        new = Arrays()
        for block, part, own in self._learners(values, statistics):
            new |= _prefixed(block, part.redraw(keys, *own, occupied))
        return new

    def ascend(self, values: Arrays, statistics: PyTree) -> Arrays:
        new = Arrays()
        for block, part, own in self._learners(values, statistics):
            new |= _prefixed(block, part.ascend(*own))
        return new

    def log_volume(self, values: Arrays, statistics: PyTree) -> Scalar:
        parts = (part.log_volume(*own) for _, part, own in self._learners(values, statistics))
        return sum(parts, jnp.zeros(()))

    # As a family.

    @property
    def takes_covariates(self) -> bool:  # type: ignore[override]
        return any(part.takes_covariates for part in self.parts)

    @property
    def imputes(self) -> bool:  # type: ignore[override]
        return any(part.imputes for part in self.parts)

    @property
    def signed_statistics(self) -> tuple[str, ...] | None:  # type: ignore[override]
        each = [part.signed_statistics for part in self.parts]
        return None if None in each else sum(each, ())

    @property
    def most_ties(self) -> float:  # type: ignore[override]
        return min(part.most_ties for part in self.parts)

    @property
    def is_conjugate(self) -> bool:
        return super().is_conjugate and all(part.is_conjugate for part in self.parts)

    def has_predictor(self) -> bool:  # type: ignore[override]
        return super().has_predictor() and all(part.has_predictor() for part in self.parts)

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        atoms = Atoms()
        for (block, part), own in zip(self._items(), law.parts, strict=True):
            atoms |= _prefixed(block, part.atoms(_sampler(block, sample), own))
        return atoms

    def kernel(self, atom: Atoms, *covariates: PyTree) -> Product:
        factors = [part.kernel(_own(block, atom), *covariates) for block, part in self._items()]
        for block, factor in zip(self.blocks, factors, strict=True):
            if factor.event_shape != (() if block.scalar else (len(block.places),)):
                raise ValueError(
                    f"The family of the columns {block.name!r} describes the shape "
                    f"{factor.event_shape}. Give a name a family of scalars, and a tuple of names "
                    "a family of vectors of that length."
                )
        return Product(self.blocks, tuple(factors))

    def _sum(self, score: Callable[[Block, Any, Rows], AtomsByRows], rows: Rows) -> AtomsByRows:
        total = jnp.zeros(())
        for block, part, own, seen in self._with_rows(rows):
            total += jnp.where(seen, score(block, part, own), 0.0)
        return total

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        return self._sum(
            lambda block, part, own: part.log_likelihood(_own(block, atoms), own), rows
        )

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        return self._sum(lambda _, part, own: part.expected_log_likelihood(own), rows)

    def statistics(self, rows: Rows, weights: AtomsByRows) -> PyTree:
        parts = self._with_rows(rows)
        return {b.name: part.statistics(own, weights * seen) for b, part, own, seen in parts}

    def statistics_by_label(self, rows: Rows, labels: PerRow) -> PyTree:
        return {
            block.name: part.statistics_by_label(own, jnp.where(seen, labels, -1))
            for block, part, own, seen in self._with_rows(rows)
        }

    def expected_statistics(self, law: Self, rows: Rows, weights: AtomsByRows) -> PyTree:
        pairs = zip(self._with_rows(rows), law.parts, strict=True)
        return {
            block.name: part.expected_statistics(its_law, own, weights * seen)
            for (block, part, own, seen), its_law in pairs
        }

    def scratch(self, size: int, rows: Rows, expecting: bool) -> int:
        parts = self._with_rows(jax.tree.map(lambda x: x[:1], rows))
        return sum(part.scratch(size, own, expecting) for _, part, own, _ in parts)

    def posterior(self, statistics: PyTree) -> Self:
        parts = (part.posterior(statistics[block.name]) for block, part in self._items())
        return self.replace(parts=tuple(parts))

    def log_marginal(self, statistics: PyTree) -> PerAtom:
        parts = (part.log_marginal(statistics[block.name]) for block, part in self._items())
        return sum(parts, jnp.zeros(()))

    def merge(self, a: PyTree, b: PyTree) -> PyTree:
        return {x.name: part.merge(a[x.name], b[x.name]) for x, part in self._items()}

    def rescale(self, statistics: PyTree, factor: ArrayLike) -> PyTree:
        return {b.name: part.rescale(statistics[b.name], factor) for b, part in self._items()}

    def predictor(self) -> Predictor:
        layout = tuple((block, part.takes_covariates) for block, part in self._items())
        return _Predictors(layout, tuple(part.predictor() for part in self.parts))

    # Gaps.

    def survey(self, missing: np.ndarray) -> dict[str, Gaps | None]:
        found = {}
        for block, part in self._items():
            flags = missing[:, block.places]
            if (flags := flags & ~flags.all(1, keepdims=True)).any():
                found[block.name] = part.survey(flags) if part.imputes else None
        return found

    def impute(self, noise: Array, atoms: Atoms, rows: Rows) -> Array:
        columns = [
            part.impute(block.take(noise), _own(block, atoms), own)
            if part.imputes and own.missing is not None
            else own.value
            for block, part, own, _ in self._with_rows(rows)
        ]
        return join(self.blocks, columns)

    def filled(self, rows: Rows) -> Rows:
        """The blocks that need no imputing keep their gaps."""
        gaps = dict.fromkeys(b.name for b in self.blocks) if rows.gaps is None else rows.gaps
        imputed = {block.name for block, part in self._items() if part.imputes}
        return rows._replace(gaps={name: x for name, x in gaps.items() if name not in imputed})

    def check(self, name: str, present: np.ndarray) -> None:
        for block, part in self._items():
            part.check(name, present[..., block.places[0] if block.scalar else list(block.places)])


class _Predictors(Predictor):
    """A predictor for each block. ``layout`` says which of the blocks take covariates."""

    def __init__(
        self, layout: tuple[tuple[Block, bool], ...], parts: tuple[Predictor, ...]
    ) -> None:
        self.layout, self.parts = layout, parts

    def _children(self) -> tuple[str, ...]:
        return ("parts",)

    def _with_row(self, row: Rows) -> Iterator[tuple[Predictor, Rows, Any]]:
        for (block, takes_covariates), part in zip(self.layout, self.parts, strict=True):
            yield part, *_rows_of(block, row, takes_covariates)

    def score(self, row: Rows, own: Scalar) -> tuple[Scalar, Scalar]:
        total, near = jnp.zeros(()), jnp.array(True)
        for part, cells, seen in self._with_row(row):
            score, close = part.score(cells, own)
            total, near = total + jnp.where(seen, score, 0.0), near & jnp.where(seen, close, True)
        return total, near

    def updated(self, row: Rows, count: Scalar) -> Self:
        parts = (part.updated(cells, count * seen) for part, cells, seen in self._with_row(row))
        return self.replace(parts=tuple(parts))
