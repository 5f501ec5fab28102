"""What every distribution owes its caller: right shapes, data that count once, and its support."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import NORMAL, plan_of
from numpyro import handlers

import numpyro_bnp as bnp
from numpyro_bnp import families

#: Arguments for each distribution whose shapes follow from theirs.
INFERRED = {
    "StickBreaking": (np.ones((3, 1, 4)), np.ones((2, 1))),
    "LogGamma": (np.ones((3, 1)), np.ones(2)),
    "LogitBeta": (np.ones((3, 1)), np.ones(2), np.ones(())),
    "RowLabels": (np.ones((3, 2)),),
}


def descendants(kind):
    return {x for child in kind.__subclasses__() for x in (child, *descendants(child))}


def test_inferred_shapes_are_right_or_declined():
    ours = [x for x in descendants(dist.Distribution) if x.__module__.startswith("numpyro_bnp")]
    assert {bnp.GEM, bnp.HiddenMarkov, bnp.PolyaUrn} < set(ours)
    for kind in ours:
        if args := INFERRED.get(kind.__name__):
            made = kind(*args)
            assert kind.infer_shapes(*map(np.shape, args)) == (made.batch_shape, made.event_shape)
        else:
            with pytest.raises(NotImplementedError):
                kind.infer_shapes((3, 2))


def root(base=NORMAL):
    return bnp.measure("G0", bnp.DirichletProcess(1.0, base), 3)


def by_group(process):
    with numpyro.plate("groups", 2):
        return bnp.measure("G", process)


def chains():
    return by_group(bnp.MarkovTransitions(1.0, root()))


def words():
    return bnp.measure("V", bnp.Vocabulary(4))


WEEKEND, SERIES = (np.arange(14) % 7 > 4).astype(int), np.linspace(-1, 1, 14)
REPEATING = {
    "an index for each step": lambda: (bnp.HiddenMarkov(chains()[WEEKEND], num_steps=14), SERIES),
    "and with durations": lambda: (
        bnp.HiddenSemiMarkov(chains()[WEEKEND], dist.Poisson(2.0), num_steps=14),
        SERIES,
    ),
    "a plate of steps": lambda: (bnp.HiddenMarkov(chains()[0], num_steps=14).expand([14]), SERIES),
    "no index": lambda: (bnp.HiddenMarkov(chains(), num_steps=14), SERIES),
    "one row for all": lambda: (bnp.Mixture(root()).expand([14]), SERIES[:1]),
    "a plate too many": lambda: (bnp.Mixture(root()).expand([2, 14]), SERIES),
    "an index for each feature": lambda: (
        bnp.Mixture(
            by_group(bnp.DirichletProcess(1.0, root()))[WEEKEND],
            lambda atom: dist.Normal(atom["loc"]).expand([14]).to_event(1),
        ),
        SERIES,
    ),
    "an index for each word": lambda: (
        bnp.BagOfWords(
            by_group(bnp.DirichletProcess(1.0, root(families.Categorical(np.ones(14)))))[WEEKEND]
        ),
        WEEKEND,
    ),
    "a plate of markers": lambda: (
        bnp.Genotype(root(families.Bernoulli(np.ones(14), np.ones(14)))).expand([14]),
        WEEKEND,
    ),
    "symbols": lambda: (bnp.Symbols(words()).expand([2, 14]), WEEKEND),
}


@pytest.mark.parametrize("case", REPEATING)
def test_data_are_never_counted_several_times(case):
    def model():
        law, value = REPEATING[case]()
        numpyro.sample("y", law, obs=value)

    with pytest.raises(ValueError, match=r"Site 'y' has shape.*would count (14|2) times"):
        plan_of(model)


def test_an_index_for_each_step_is_refused_under_any_engine():
    def score():
        law, value = handlers.seed(REPEATING["an index for each step"], 0)()
        return law.log_prob(value)

    with pytest.raises(ValueError, match=r"HiddenMarkov\(G\).*14 times.*covariates="):
        jax.eval_shape(score)


def test_one_series_can_still_be_scored_under_each_group():
    def score():
        return bnp.HiddenMarkov(handlers.seed(chains, 0)(), num_steps=14).log_prob(SERIES)

    assert jax.eval_shape(score).shape == (2,)


LEVELS = families.Categorical(np.ones(3))
COLUMNS = families.Columns({"n": families.Poisson(2.0, 1.0), "level": LEVELS})
DISCRETE = {
    "Symbols": lambda: bnp.Symbols(words()),
    "Mixture": lambda: bnp.Mixture(root(LEVELS)),
    "Columns": lambda: bnp.Mixture(root(COLUMNS)),
    "a kernel of Columns": lambda: bnp.Mixture(root(COLUMNS), COLUMNS.kernel),
    "a chain of Columns": lambda: bnp.HiddenMarkov(
        bnp.measure("P", bnp.MarkovTransitions(1.0, root(COLUMNS))), num_steps=2
    ),
    "HiddenMarkov": lambda: bnp.HiddenMarkov(
        bnp.measure("P", bnp.MarkovTransitions(1.0, root(LEVELS))), num_steps=2
    ),
    "BagOfWords": lambda: bnp.BagOfWords(root(LEVELS)),
    "PolyaUrn": lambda: bnp.PolyaUrn(1.0, dist.Poisson(1.0), [0, 0, 1]),
    "Genotype": lambda: bnp.Genotype(root(families.Bernoulli(np.ones(2), np.ones(2)))),
    "ChineseRestaurant": lambda: bnp.ChineseRestaurant(1.0, 3),
    "ChineseRestaurantFranchise": lambda: bnp.ChineseRestaurantFranchise(1.0, 1.0, [0, 0]),
    "durations": lambda: bnp.poisson_durations("D", root(), 3.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", DISCRETE)
def test_a_traced_fraction_is_impossible(case):
    @jax.jit
    def score(cell):
        law = handlers.seed(DISCRETE[case], 0)()
        return law.log_prob(jnp.full(law.shape(), cell)).sum()

    assert np.isfinite(score(0.0)) and score(0.5) == -np.inf
