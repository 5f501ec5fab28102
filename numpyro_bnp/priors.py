"""What a process implies before any data, and how to choose its parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from numpyro.distributions import Normal

from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.data import checks
from numpyro_bnp.models.finite.process import MixtureOfFiniteMixtures
from numpyro_bnp.models.sticks.urn import Urn

__all__ = ["concentration", "num_clusters", "num_components", "truncation"]

#: The most atoms that a truncation by tolerance may choose. A fit with more would be impractical.
MAX_LEVEL = 10_000
# A concentration is sought within exp of plus and minus this, above its floor. The number of
# clusters has all but reached its limits there.
_LOG_REACH = 20.0


def _urn(owner: str, process: object) -> Urn:
    if not isinstance(process, Urn) or checks.is_traced(process.replace(base=None)):
        raise ValueError(
            f"{owner} needs a Dirichlet, Pitman-Yor or normalized inverse-Gaussian process, or a "
            "mixture of finite mixtures, with constant parameters. For any other, simulate the "
            "model with Predictive."
        )
    return process


def num_clusters(process: Process, num_rows: int) -> np.ndarray:
    """Compute the exact prior distribution of the number of clusters in a data set.

    No truncation enters. For the Dirichlet process this is the formula of :cite:t:`antoniak1974`.
    For a latent concentration, give the process an array of draws from its prior, and average over
    the leading axis of the result.

    :param process: a Dirichlet, Pitman-Yor or normalized inverse-Gaussian process, or a mixture of
        finite mixtures, with constant parameters. Its base does not matter.
    :param num_rows: the number of rows in the data set.
    :return: the probabilities of 0, 1, ..., ``num_rows`` clusters, shaped
        ``(*batch, num_rows + 1)``, where ``batch`` is the shape of the parameters.

    **Example**

    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> bnp.priors.num_clusters(bnp.DirichletProcess(1.0, base), 3).round(3).tolist()
    [0.0, 0.333, 0.5, 0.167]
    """
    num_rows = checks.size("num_clusters: num_rows", num_rows)
    return _urn("num_clusters", process).prob_num_clusters(num_rows)


def num_components(process: Process) -> np.ndarray:
    """Compute the prior distribution of the number of components of a finite mixture.

    Some components may get no rows. :func:`num_clusters` counts only those that get some.

    :param process: a ``MixtureOfFiniteMixtures`` with constant parameters.
    :return: the probabilities of 0, 1, ..., 1024 components, shaped ``(..., 1025)``. The last is
        that of 1024 or more.

    **Example**

    >>> import numpyro.distributions as dist
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> process = bnp.MixtureOfFiniteMixtures(dist.Poisson(1.0), 1.0, base)
    >>> round(float(bnp.priors.num_components(process)[1]), 3)  # of a single component
    0.368
    """
    if not isinstance(_urn("num_components", process), MixtureOfFiniteMixtures):
        raise ValueError(
            "num_components needs a MixtureOfFiniteMixtures. Any other process has infinitely many "
            "components, so use num_clusters."
        )
    return np.insert(np.exp(np.asarray(process.arrays()["log_prior"], float)), 0, 0.0, -1)


def concentration(
    kind: Callable[..., Process], expected: float, num_rows: int, **parameters: Any
) -> float:
    """Find the concentration that gives an expected number of clusters under the prior.

    :param kind: the class of the process: ``DirichletProcess``, ``PitmanYorProcess``,
        ``NormalizedInverseGaussianProcess`` or ``MixtureOfFiniteMixtures``.
    :param expected: the mean number of clusters that you want. A number that no concentration gives
        is an error.
    :param num_rows: the number of rows in the data set.
    :param parameters: the other parameters of the process by name, such as ``discount`` or
        ``num_components``, without the base.
    :return: the concentration, as a float.

    **Example**

    >>> import numpyro_bnp as bnp
    >>> round(bnp.priors.concentration(bnp.DirichletProcess, expected=5, num_rows=100), 2)
    0.95
    """
    num_rows = checks.size("concentration: num_rows", num_rows)
    if not isinstance(kind, type):
        raise ValueError("concentration needs the class of a process, such as DirichletProcess.")
    floor, finite = -parameters.get("discount", 0.0), issubclass(kind, MixtureOfFiniteMixtures)
    leading = [parameters.pop("num_components", None)] if finite else []

    def mean(log_excess: float) -> float:
        process = kind(*leading, floor + np.exp(log_excess), base=Normal(), **parameters)
        return float(_urn("concentration", process).expected_num_clusters(num_rows))

    low, high = -_LOG_REACH, 0.0
    most = mean(_LOG_REACH) if finite else num_rows
    rule = f"between {mean(low):.4g}, the least that {kind.__name__} gives, and {most:.6g}"
    checks.require("concentration: expected", expected, lambda k: mean(low) < k < most, rule)
    while mean(high) < expected:
        low, high = high, high + 1
    root = scipy.optimize.brentq(lambda x: mean(x) - expected, low, high, xtol=1e-9)
    return float(floor + np.exp(root))


def first_level(what: str, remainders: np.ndarray, tolerance: float) -> int:
    """The fewest atoms that leave a mass within the tolerance, for every process of a batch.

    :param remainders: the mean mass beyond 1, ..., ``MAX_LEVEL`` atoms, along the last axis.
    """
    left = remainders.reshape(-1, MAX_LEVEL).max(0)
    if left[-1] <= tolerance:
        return int(np.argmax(left <= tolerance)) + 1
    power = np.log(left[-2] / left[-1]) / np.log(MAX_LEVEL / (MAX_LEVEL - 1))
    raise ValueError(
        f"{what} has a mass of {left[-1]:.2g} beyond even {MAX_LEVEL} atoms, where it falls as "
        f"their number to the power -{power:.2g}. Raise tolerance=, or choose the level yourself "
        "and use check_truncation after the fit."
    )


def truncation(process: Process, tolerance: float, num_rows: int = 1) -> int:
    r"""Find the fewest atoms that leave a negligible mass beyond the truncation.

    The result is the least :math:`K` for which

    .. math:: n \, \mathrm{E} \sum_{k > K} w_k \le \epsilon.

    That bounds the prior probability that any of :math:`n` rows falls beyond the first :math:`K`
    atoms, as in :cite:t:`ishwaran2001`. The mass falls geometrically for a Dirichlet process, but
    only as ``K ** (1 - 1 / discount)`` for Pitman-Yor and as ``1 / K`` for the inverse-Gaussian.
    Needing over 10,000 atoms is an error. For a mixture of finite mixtures, the probability of more
    components stands for the mass.

    :param process: a process with constant parameters. For a batch of them, the result suffices for
        every one.
    :param tolerance: :math:`\epsilon`, between 0 and 1.
    :param num_rows: the number of rows :math:`n`. The default bounds the mean mass itself.
    :return: the number of atoms.

    **Example**

    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> bnp.priors.truncation(bnp.DirichletProcess(1.0, base), tolerance=0.01, num_rows=1000)
    17
    """
    checks.require("truncation: tolerance", tolerance, lambda t: 0 < t < 1, "in (0, 1)")
    tolerance /= checks.size("truncation: num_rows", num_rows)
    remainders = process.expected_remainders(MAX_LEVEL)
    return first_level(f"This {type(process).__name__}", remainders, tolerance)
