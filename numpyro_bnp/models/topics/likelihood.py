"""Documents whose every token draws its own topic from a measure."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.likelihood import Likelihood, atom_probs
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.data.counts import Counts, read_counts
from numpyro_bnp.models.topics.rows import Documents
from numpyro_bnp.models.topics.term import DocumentTerm
from numpyro_bnp.ops.linalg import einsum
from numpyro_bnp.types import Input, Key, Shape

# How far from 1 a given topic may sum. It allows for rounding in float32 over a large vocabulary.
_SUM_TOLERANCE = 1e-3


class _WordCounts(constraints.ParameterFreeConstraint):
    is_discrete = True
    event_dim = 1

    def __call__(self, x: Counts | Array | np.ndarray) -> Array | np.ndarray:
        if isinstance(x, Counts):
            return np.ones(len(x), bool)
        return constraints.nonnegative_integer(x).all(-1)

    def feasible_like(self, prototype: ArrayLike) -> Array:
        return jnp.zeros_like(prototype)


class BagOfWords(Likelihood):
    r"""The likelihood of a topic model, in which each token of a document draws its own topic.

    .. math:: y_d \sim \mathrm{Multinomial}\Big(n_d, \sum_k w_{dk} \phi_k\Big)

    Here :math:`y_d` holds the word counts of document :math:`d`, which is scored given its length
    :math:`n_d`. Over a hierarchical Dirichlet process, this is the topic model of
    :cite:t:`teh2006`, which extends that of :cite:t:`blei2003`. Observe it with a corpus shaped
    ``(documents, words)``, in any form that :func:`as_counts` takes.

    :param measure: a measure with weights :math:`w_{dk}` for each document, or one set for all. Its
        atoms are the topics :math:`\phi_k`: those of ``families.Categorical``, or any vectors of
        probabilities, bare or in a field named ``probs``.
    :param total_count: the lengths :math:`n_d` of simulated documents, a scalar or shaped
        ``(documents,)``. Simulated documents are dense arrays. It is needed only to simulate or to
        take moments.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.

    **Example**

    >>> import numpy as np
    >>> import jax
    >>> import numpyro
    >>> from numpyro.infer import Predictive
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Categorical(np.full(6, 0.1))  # six words
    >>> def model(counts=None):
    ...     G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), truncation=5)
    ...     with numpyro.plate("documents", 3):
    ...         G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
    ...         numpyro.sample("words", bnp.BagOfWords(G, total_count=20), obs=counts)
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["G0_probs"].shape, draws["words"].shape
    ((100, 5, 6), (100, 3, 6))
    """

    pytree_data_fields = ("total_count",)
    support = _WordCounts()

    def __init__(
        self, measure: Measure, total_count: Input = None, *, validate_args: bool | None = None
    ) -> None:
        self.set_measure(measure)
        probs = atom_probs(measure.pools)
        if probs is None or probs.ndim != len(measure.pool_shape) + 2:
            raise ValueError(
                f"{self._title} needs atoms that are probabilities over the words. Use the base "
                "families.Categorical(np.full(num_words, smoothing))."
            )
        if measure.family is None and not checks.is_traced(probs):
            name, total = f"{self._title}: the sum of a topic", np.sum(np.asarray(probs), -1)
            cure = "Normalise the atoms."
            checks.require(name, total, lambda t: abs(t - 1) < _SUM_TOLERANCE, "1", cure)
        if total_count is not None:
            total_count = inputs.as_array(f"{self._title}: total_count", total_count)
            checks.whole(f"{self._title}: total_count", total_count)
        self.total_count = total_count
        shapes = {"measure": measure.batch_shape, "total_count": np.shape(total_count)}
        batch_shape = checks.broadcast(f"The documents of {self._title}", **shapes)
        super().__init__(batch_shape, probs.shape[-1:], validate_args=validate_args)

    def obstacle(self, observed: bool) -> str:
        if not observed:
            return "is an unobserved bag of words"
        return "has separate topics in a plate" if self.measure.num_pools > 1 else ""

    def supports(self, rows: Documents) -> bool:
        return True

    def convert(self, name: str, value: Input) -> Counts | Array | np.ndarray:
        if getattr(value, "ndim", 2) != 2:
            return inputs.as_array(name, value)
        width = (value.shape if hasattr(value, "shape") else self.event_shape)[-1]
        self._require_width(name, width)
        return read_counts(name, value, width)

    def _require_width(self, name: str, width: int) -> None:
        if (width,) != self.event_shape:
            raise ValueError(
                f"{name} has counts of {width} words, but the topics have {self.event_shape[0]}. "
                "Use one vocabulary, and give its size as as_counts(..., num_words=)."
            )

    def _documents(self, name: str, value: Input, mask: Input) -> tuple[Documents, Shape]:
        """The flattened documents, and the batch shape that they came from."""
        value = self.convert(name, value)
        lead, width = value.shape[:-1], value.shape[-1] if value.ndim else 0
        self._require_width(name, width)
        shape = inputs.batch_shape(name, "plates, index or mask", lead, self.batch_shape)
        corpus = read_counts(name, value if value.ndim == 2 else value.reshape(-1, width), width)
        if shape != lead:
            corpus = corpus[np.broadcast_to(np.arange(len(corpus)).reshape(lead), shape).ravel()]
        if mask is not None:
            corpus = corpus.replace(sizes=corpus.sizes * jnp.broadcast_to(mask, shape).ravel())
        return Documents(corpus, jnp.broadcast_to(self.measure.groups, shape).ravel()), shape

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> DocumentTerm:
        rows = self._documents(name or f"obs= of {self._title}", value, mask)[0]
        return DocumentTerm(self.measure, rows)

    def check(self, name: str, value: Input, mask: Input = None) -> None:
        value = self.convert(name, value)
        self._documents(name, value, mask)
        self.refuse_repeats(name, value.shape)

    def log_prob(self, value: Input) -> Array:
        value = self.convert(name := f"obs= of {self._title}", value)
        rows, shape = self._documents(name, value, None)
        if self._plated or self.event_shape[0] in self._repeats(value.shape):
            self.refuse_repeats(name, value.shape)
        documents, _, counts = rows.corpus.entries()
        wrong = jax.ops.segment_sum((counts < 0) + counts % 1, documents, rows.size) > 0
        log_prob = DocumentTerm(self.measure, rows).log_prob()
        return jnp.where(wrong, -jnp.inf, log_prob).reshape(shape)

    @property
    def probs(self) -> Array:
        """Each document's probabilities of the words, as a dense array."""
        measure = self.measure
        probs = einsum("...k,...kv->...v", measure.weights, atom_probs(measure.atoms))
        return jnp.broadcast_to(probs, self.shape())

    def _lengths(self) -> Array:
        if self.total_count is None:
            raise ValueError(f"{self._title}: give total_count= to simulate or take moments.")
        return jnp.broadcast_to(self.total_count, self.batch_shape).astype(float)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        shape = self.shape(sample_shape)
        lengths = jnp.broadcast_to(self._lengths(), shape[:-1])
        return random.multinomial(key, lengths, jnp.broadcast_to(self.probs, shape)).astype(int)

    @property
    def mean(self) -> Array:
        return self._lengths()[..., None] * self.probs

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.probs)
