"""The hot loops, as shares of this machine's matrix-product rate or memory bandwidth."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
from harness import KEY

import numpyro_bnp as bnp
from numpyro_bnp.core.protocols.terms import Means
from numpyro_bnp.models.hmm import chains
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.mixture.variational.expectation import expect_rows
from numpyro_bnp.models.topics import tallies as topics
from numpyro_bnp.ops import draws, linalg


def seconds(fn, *args):
    fn, args = jax.jit(fn), jax.device_put(args)
    return harness.median_seconds(lambda: fn(*args), 11)


def gaussian_passes():
    y = harness.gaussians(200_000)[0]
    model = jax.jit(lambda: harness.prior_trace(harness.gaussian_model(y), y)["y"]["fn"].bind(y))
    term = model()
    family = term.measure.flat_family
    statistics = jax.jit(lambda t: t.row_statistics(t.draw_labels(KEY)))
    law = family.posterior(found := statistics(term))

    def expect(term, law, found):
        return expect_rows(term, Means(None, {}, law, found, None, False))

    # For each row and atom, the density and the moments each take a product of 66 monomials.
    flops = 2 * 2 * 66 * 50 * len(y)
    yield "Gaussian rows, sampled", flops / seconds(statistics, term)
    yield ("Gaussian rows, expected", flops / seconds(expect, term, law, found))


def shares(_):
    square, long = jnp.ones((2048, 2048)), jnp.ones(2**26)
    rate = 2 * 2048**3 / seconds(linalg.matmul, square, square)
    bandwidth = 4 * long.size / seconds(jnp.sum, long)
    print(f"products at {rate / 1e9:.0f} GFLOP/s, and reads at {bandwidth / 1e9:.1f} GB/s")
    for name, ours in gaussian_passes():
        harness.report(f"{name}, GFLOP/s", ours / 1e9, "matrix product", rate / 1e9, more=True)

    rng = np.random.default_rng(0)
    log_weights, live = np.log(np.full((20, 20), 0.05)), np.ones((1, 100_000), bool)
    chain = Chain(log_weights[0], log_weights, rng.normal(size=(1, 100_000, 20)), live)
    flops = 3 * 2 * 20 * 20 * live.size / seconds(lambda c: chains.smooth(c, False), chain)
    harness.report(
        "Forward-backward, GFLOP/s", flops / 1e9, "matrix product", rate / 1e9, more=True
    )

    corpus = bnp.as_counts(rng.poisson(0.1, (1000, 5000)))
    inputs = corpus, rng.dirichlet(np.ones(5000), 128).T, np.full((1000, 128), 0.1)
    row_bytes, shapes = 4 * 128 * corpus.capacity, np.full(2**22, 0.5)
    moved = {  # a topic step reads its entries' rows twice in each of nine rounds
        "Topics, expected": 18
        * row_bytes
        / seconds(lambda *x: topics.expected_tallies(*x, 8), *inputs),
        "Topics, sampled": row_bytes / seconds(topics.draw_tallies, KEY, *inputs),
        "Gamma draws": 8 * shapes.size / seconds(draws.log_gamma, KEY, shapes),
    }
    for name, ours in moved.items():
        harness.report(f"{name}, GB/s", ours / 1e9, "memory", bandwidth / 1e9, more=True)


if __name__ == "__main__":
    harness.main(shares)
