"""Unphased genotypes, each the sum of two haplotypes drawn from a measure."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from numpyro.distributions import constraints

from numpyro_bnp.core.binary import Binary
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.likelihood import Likelihood, atom_probs
from numpyro_bnp.core.rows import Rows, as_rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.families import Bernoulli
from numpyro_bnp.models.haplotypes.alleles import misread
from numpyro_bnp.models.haplotypes.term import GenotypeTerm
from numpyro_bnp.ops.keys import sampler_key, split_key
from numpyro_bnp.types import Input, Key, PyTree, Shape


def check_genotypes(name: str, value: Array | np.ndarray, skip: np.ndarray) -> None:
    cure = "Count the copies of one allele, and mark the gaps with missing=."
    checks.require(name, value, lambda g: np.isin(g, (0, 1, 2)) | skip, "0, 1 or 2", cure)


class Genotype(Likelihood):
    r"""The likelihood of unphased genotypes, each the sum of two haplotypes from a measure.

    .. math::

        h_1, h_2 \sim G, \quad y_m = r_{1m} + r_{2m}, \quad
        r_{cm} \sim \mathrm{Bernoulli}\big(h_{cm} (1 - \epsilon_m) + (1 - h_{cm}) \epsilon_m\big)

    A genotype :math:`y` counts the copies of allele 1 at each marker :math:`m`: 0, 1 or 2. The pair
    of haplotypes is summed out. The model follows :cite:t:`xing2007`, and :cite:t:`xing2006` for
    several populations. Put the site in a plate of people, and observe data shaped
    ``(people, markers)``.

    :param measure: :math:`G`, perhaps indexed by each person's population. Its atoms are
        haplotypes, from a base such as ``dist.Bernoulli(0.5).expand([markers]).to_event(1)``. They
        may also be the probabilities of allele 1, bare or in a field named ``probs``, as those of
        ``families.Bernoulli`` are.
    :param error_rate: :math:`\epsilon`, the probability of misreading one allele, from 0 to 0.5. It
        is a scalar or is shaped ``(markers,)``. By default there are no errors.
    :param missing: booleans, shaped as the data or ``(people,)``, that mark what is to be
        marginalised. The data may hold anything there. By default nothing is missing.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.

    **Example**

    >>> import numpyro.distributions as dist
    >>> import jax
    >>> import numpyro
    >>> from numpyro.infer import Predictive
    >>> import numpyro_bnp as bnp
    >>> base = dist.Bernoulli(0.5).expand([6]).to_event(1)  # six markers
    >>> def model(y=None):
    ...     G = bnp.measure("G", bnp.DirichletProcess(1.0, base), truncation=5)
    ...     with numpyro.plate("people", 8):
    ...         numpyro.sample("y", bnp.Genotype(G, error_rate=0.01), obs=y)
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["G_atoms"].shape, draws["y"].shape
    ((100, 5, 6), (100, 8, 6))
    """

    pytree_data_fields = ("error_rate", "missing")

    def __init__(
        self,
        measure: Measure,
        *,
        error_rate: Input = 0,
        missing: Input = None,
        validate_args: bool | None = None,
    ) -> None:
        self.set_measure(measure)
        atoms = atom_probs(measure.pools)
        other = measure.family is not None and not isinstance(measure.family, Bernoulli | Binary)
        if atoms is None or other or atoms.ndim != len(measure.pool_shape) + 2:
            raise ValueError(
                f"{self._title} needs atoms with an entry for each marker. Use the base "
                "dist.Bernoulli(0.5).expand([markers]).to_event(1), or families.Bernoulli."
            )
        checks.require(f"{self._title}: an atom", atoms, lambda p: (p >= 0) & (p <= 1), "in [0, 1]")
        name, event_shape = f"{self._title}: error_rate", atoms.shape[-1:]
        self.error_rate = inputs.as_float(name, error_rate)
        checks.require(name, self.error_rate, lambda e: (e >= 0) & (e <= 0.5), "in [0, 0.5]")
        if self.error_rate.shape not in ((), event_shape):
            raise ValueError(f"{name} must be a scalar or have shape {event_shape}.")
        shapes, self.missing = {"measure": measure.batch_shape}, None
        if (gaps := inputs.missing(self._title, missing)) is not None:
            self.missing = gaps if gaps.ndim > 1 else gaps[..., None]
            rule = f"{self._title}: missing= and one genotype"
            checks.broadcast(rule, missing=self.missing.shape[-1:], genotype=event_shape)
            shapes["missing"] = self.missing.shape[:-1]
        batch_shape = checks.broadcast(f"The people of {self._title}", **shapes)
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, 2), 1)

    def _people(self, name: str, value: Array | np.ndarray) -> Shape:
        """The shape of the people: the leading axes of ``value``, broadcast with the batch."""
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but the haplotypes have {self.event_shape[0]} "
                "markers. Put the people first, and give the base an entry for each marker."
            )
        others = "plates, index, mask or missing="
        shape = inputs.batch_shape(name, others, value.shape[:-1], self.batch_shape)
        if not math.prod(shape):
            raise ValueError(f"{name} has no people. Pass some data, or obs=None to simulate.")
        return shape

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> GenotypeTerm:
        name = name or f"obs= of {self._title}"
        value = inputs.as_array(name, value)
        shape = self._people(name, value)
        value, measure = as_rows(value, shape, 1).astype(float), self.measure
        gaps = None if self.missing is None else as_rows(self.missing, shape, 1)
        gaps = None if gaps is None else jnp.broadcast_to(gaps, value.shape)
        active = None if mask is None else as_rows(mask, shape)
        value = value if gaps is None else jnp.where(gaps, 0.0, value)
        value = value if active is None else jnp.where(active[:, None], value, 0.0)
        groups = None if measure.num_groups == 1 else as_rows(measure.groups, shape)
        rows = Rows(value, jnp.broadcast_to(self.error_rate, value.shape), gaps, active, groups)
        chromosomes = jax.tree.map(lambda x: jnp.repeat(x, 2, 0), rows)
        return GenotypeTerm(measure, None, chromosomes, (*shape, 2))

    def check(self, name: str, value: Input, mask: Input = None, strict: bool = True) -> None:
        value = inputs.as_array(name, value)
        self._people(name, value)
        if strict:
            self.refuse_repeats(name, value.shape)
        if not checks.is_traced((self.missing, mask)):
            skip = np.asarray(False if self.missing is None else self.missing)
            skip = skip | ~np.asarray(True if mask is None else mask)[..., None]
            check_genotypes(name, value, skip)

    def log_prob(self, value: Input) -> Array:
        self.check(f"obs= of {self._title}", value, strict=self._plated)
        term = self.bind(value)
        log_prob = jnp.where(self.support(term.rows.value[::2]), term.log_prob(), -jnp.inf)
        return log_prob.reshape(term.shape[:-1])

    def _reads(self, atoms: PyTree) -> Array:
        """The probability of reading allele 1 at each marker of these atoms."""
        probs = atom_probs(atoms)
        return misread((probs, 1 - probs), self.error_rate)[0]

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        label_key, key = split_key(key)
        groups = jnp.broadcast_to(self.measure.groups, (2, *sample_shape, *self.batch_shape))
        atoms = self.measure.atoms_of(groups, self.measure.sample_labels(label_key, groups))
        return random.bernoulli(sampler_key(key), self._reads(atoms)).sum(0)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(2 * self.measure.integrate(self._reads), self.shape())

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean / 2)
