"""The logit stick-breaking process (Ren, Du, Carin and Dunson 2011; Rigon and Durante 2021)."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.likelihood import unwrap
from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.protocols.process import Process, Weights
from numpyro_bnp.core.protocols.proposals import Proposer
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.logit_sticks.edits import EditSticks
from numpyro_bnp.models.logit_sticks.moves import RedrawSticks
from numpyro_bnp.models.logit_sticks.proposals import StickEdits
from numpyro_bnp.models.mixture.gibbs.choice import can_deal_in_turn
from numpyro_bnp.ops import sticks
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.types import AtomCounts, Input, Key, LogWeights, Options, PyTree, Shape

# Under a prior that is centred on zero, each stick takes half of what is left on average.
_DEFAULT_TRUNCATION = 20


class LogitMeasure(Measure):
    """Shared atoms, with weights that :meth:`at` gives for any features.

    Its own weights are those at the features (1, 0, ..., 0), where only an intercept acts.
    """

    coefficients: Array  #: shaped (sticks, features)

    def _children(self) -> tuple[str, ...]:
        return *super()._children(), "coefficients"

    def at(self, features: Input) -> Self:
        """The measures at these features, which lie along the last axis. Pass it to ``Mixture``."""
        name, size = f"The features of {self.name}.at", self.coefficients.shape[-1]
        features = inputs.finite(name, features)
        if features.shape[-1:] != (size,):
            raise ValueError(
                f"{name} have shape {features.shape}, but need a last axis of {size}, as the "
                "coefficients have. Give a row for each observation, with a column of ones first."
            )
        return self.replace(index=features)

    # Features take the place of an index, since they too only say which weights are meant.

    @property
    def features(self) -> Any:
        return self.index

    @property
    def batch_shape(self) -> Shape:
        return () if self.index is None else self.index.shape[:-1]

    @property
    def groups(self) -> np.ndarray:
        return np.zeros(self.batch_shape, np.int32)

    def log_weights_at(self, features: Array) -> LogWeights:
        return sticks.log_weights(matmul(features, self.coefficients.T))

    @property
    def log_weights(self) -> Array:
        return self.group_log_weights if self.index is None else self.log_weights_at(self.index)

    def __getitem__(self, index: Input) -> NoReturn:
        raise ValueError(
            f"Measure {self.name!r} takes no index. Use {self.name}.at(features[index])."
        )

    def sample(self, key: Key, sample_shape: Shape = ()) -> PyTree:
        return self.by_row().sample(key, sample_shape)

    def integrate(self, fn: Callable[[PyTree], PyTree] = lambda atom: atom) -> PyTree:
        return self.by_row().integrate(fn)

    def require_normalized(self, owner: str) -> NoReturn:
        raise ValueError(
            f"{owner} cannot draw from {self.name!r} in this way, since its weights vary with "
            f"features. Use Mixture({self.name}.at(features))."
        )


def _read_normal(name: str, law: object) -> tuple[Any, Any]:
    """The mean vector of a normal law, and the Cholesky factor of its covariance."""
    found = f"a {type(law).__name__}"
    if isinstance(law, dist.Distribution):
        (inner, mask), zeros = unwrap(law), np.zeros(law.shape())
        found = f"a {type(inner).__name__} of shape {law.shape()}"
        usable = zeros.ndim == 1 and mask is None
        if usable and type(inner) is dist.Normal:
            scale = inputs.positive(f"{name}: scale", inner.scale)
            return inputs.finite(f"{name}: loc", inner.loc) + zeros, scale * np.eye(len(zeros))
        if usable and type(inner) in (dist.MultivariateNormal, dist.LowRankMultivariateNormal):
            tril = inputs.finite(f"{name}: the Cholesky factor of its covariance", inner.scale_tril)
            return inputs.finite(f"{name}: loc", inner.loc) + zeros, tril
    raise ValueError(
        f"{name} must be a normal law of one vector, with an entry for each feature, such as "
        f"Normal(np.zeros(num_features), 5.0) or a MultivariateNormal. It is {found}."
    )


class LogitStickBreakingProcess(Process):
    r"""A process whose weights vary with features, by a logistic regression for each stick.

    .. math::

        v_k(x) = \mathrm{sigmoid}(x^\top b_k), \quad
        w_k(x) = v_k(x) \prod_{j<k} (1 - v_j(x)), \quad \theta_k \sim H

    It is due to :cite:t:`ren2011`, and this form to :cite:t:`rigon2021`. For its measure ``G`` and
    features ``x`` shaped ``(rows, features)``, ``Mixture(G.at(x))`` mixes each row with its own
    weights. Put a column of ones first in ``x``, as the intercept. The latent site
    ``<name>_sticks`` holds :math:`b`, shaped ``(truncation - 1, features)``. The default truncation
    is 20, and the measure cannot be in a plate.

    :param coefficients: the prior of each :math:`b_k`, a ``Normal`` or ``MultivariateNormal`` of
        shape ``(features,)``. A wider one lets the weights change more abruptly. Its parameters may
        be latent sites.
    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``.

    **Example**

    >>> import numpy as np
    >>> import numpyro.distributions as dist
    >>> import jax
    >>> import numpyro
    >>> from numpyro.infer import Predictive
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> x = np.c_[np.ones(8), np.linspace(-1, 1, 8)]
    >>> def model(y=None):
    ...     process = bnp.LogitStickBreakingProcess(dist.Normal(np.zeros(2), 5.0), base)
    ...     G = bnp.measure("G", process, truncation=5)
    ...     with numpyro.plate("rows", len(x)):
    ...         numpyro.sample("y", bnp.Mixture(G.at(x)), obs=y)
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["G_sticks"].shape, draws["y"].shape
    ((100, 4, 2), (100, 8))
    """

    event_dims = {"loc": 1, "scale_tril": 2}
    plated = False

    def __init__(self, coefficients: dist.Distribution, base: Any) -> None:
        self.loc, self.scale_tril = _read_normal(
            f"{type(self).__name__}: coefficients", coefficients
        )
        super().__init__(base)

    @property
    def default_truncation(self) -> int:
        return _DEFAULT_TRUNCATION

    def realize(self, name: str, sample: Sample, shape: Shape, evidence: Any) -> Weights:
        checks.size(f"measure({name!r}): truncation", shape[-1], least=2)
        law = dist.MultivariateNormal(self.loc, scale_tril=self.scale_tril, validate_args=False)
        coefficients = sample("sticks", law.expand((shape[-1] - 1,)).to_event(1))
        return Weights(sticks.log_weights(coefficients[:, 0]), {"sticks": coefficients})

    def finish(self, measure: Measure, records: dict[str, Array]) -> LogitMeasure:
        if "sticks" not in records:
            raise ValueError(
                f"The weights of measure {measure.name!r} vary with features, so they cannot be "
                f"fixed. Condition on the site '{measure.name}_sticks' instead."
            )
        made = LogitMeasure(
            measure.name, measure.group_log_weights, measure.pools, (), measure.family
        )
        return made.replace(coefficients=records["sticks"])

    def log_prob_counts(self, counts: AtomCounts) -> Array:
        """A mixture reads the sticks, so they are integrated out only if there are no counts."""
        return jnp.zeros(())

    @classmethod
    def moves(cls, root: str, structure: Structure, options: Options) -> Sequence[Move]:
        node = structure.nodes[root]
        deals = bool(node.terms) and node.conjugate and can_deal_in_turn(structure, root)
        return EditSticks(options["split_merge"], deals), RedrawSticks()

    @classmethod
    def proposers(cls, root: str, structure: Structure) -> Sequence[Proposer]:
        return (StickEdits(structure, root),)
