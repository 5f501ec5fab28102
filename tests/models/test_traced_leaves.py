"""Terms and processes make their decisions on the host once, so traced leaves cost no more."""

import re
from collections import Counter

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL

import numpyro_bnp as bnp
from numpyro_bnp import families
from numpyro_bnp.core.protocols.child import Child
from numpyro_bnp.ops.keys import Keys

Y, GROUP = np.array([0.3, np.nan, -1.0, 2.0]), np.array([0, 0, 1, 1])
COUNTS = np.array([[2, 0, 1], [0, 0, 1]])


def root(base=NORMAL):
    return bnp.measure("G0", bnp.DirichletProcess(1.0, base), 3)


def by_group(process):
    with numpyro.plate("groups", 2):
        return bnp.measure("G", process)


def sequences(kind, *durations):
    P = by_group(bnp.MarkovTransitions(1.0, root()))
    y = np.stack([Y, Y])
    laws = (make(P) for make in durations)
    return kind(P, *laws, num_steps=4, lengths=[4, 3], missing=np.isnan(y)).bind(y)


def in_regions():
    process = bnp.SpatialNormalizedGammaProcess(*bnp.regions.windows([0, 1], 1.0), NORMAL)
    return bnp.Mixture(bnp.measure("G", process, 4)[GROUP], missing=np.isnan(Y)).bind(Y)


def nested():
    Q = bnp.measure("Q", bnp.DirichletProcess(1.0, bnp.DirichletProcess(1.0, NORMAL)), (2, 3))
    return bnp.NestedMixture(Q, GROUP, missing=np.isnan(Y)).bind(Y)


def symbols():
    G = by_group(bnp.PitmanYorProcess(1.0, 0.5, bnp.measure("V", bnp.Vocabulary(2))))
    return bnp.Symbols(G[GROUP]).bind(GROUP)


TERMS = {
    "Markov": lambda: sequences(bnp.HiddenMarkov),
    "fixed durations": lambda: sequences(bnp.HiddenSemiMarkov, lambda P: dist.Poisson(2.0)),
    "learned durations": lambda: sequences(
        bnp.HiddenSemiMarkov, lambda P: bnp.negative_binomial_durations("D", P, 3.0)
    ),
    "genotypes": lambda: bnp.Genotype(
        root(families.Bernoulli(np.ones(3), np.ones(3))), error_rate=0.1, missing=COUNTS == 1
    ).bind(COUNTS),
    "documents": lambda: bnp.BagOfWords(
        by_group(bnp.DirichletProcess(1.0, root(families.Categorical(np.ones(3)))))
    ).bind(COUNTS),
    "nested": nested,
    "regions": in_regions,
    "symbols": symbols,
}


def costly_operations(fn, *args):
    return Counter(
        re.findall(r"\b(sort|while|scan|cond|cholesky)\[", str(jax.make_jaxpr(fn)(*args)))
    )


@pytest.mark.parametrize("case", TERMS)
def test_a_term_takes_the_same_path_with_traced_leaves(case):
    def sweep(term):
        labels = term.draw(Keys(KEY), {}, term.conjugate)
        return labels, term.log_prob_given(labels, False)

    def compare():
        term = numpyro.handlers.seed(TERMS[case], 0)()
        assert costly_operations(sweep, term) == costly_operations(lambda: sweep(term))

    jax.eval_shape(compare)


def test_a_process_remembers_that_its_discount_is_zero():
    def child_is_dirichlet(discount):
        process = bnp.PitmanYorProcess(1.0, discount, NORMAL)
        return bool(jax.jit(lambda process: type(process.child()) is Child)(process))

    assert child_is_dirichlet(0.0) and not child_is_dirichlet(0.5)
