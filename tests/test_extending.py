"""A family, a process and a move written outside the package, as the guides describe."""

import jax
import jax.numpy as jnp
import moves
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    NORMAL,
    assert_partitions,
    exact_partitions,
    fit,
    mixture_model,
    stick_prior,
    student_marginal,
    vi,
)
from jax.scipy.special import betaln, digamma, gammaln
from models.mixture import test_hierarchies as hierarchies
from scipy import integrate, stats

import numpyro_bnp as bnp
from numpyro_bnp import protocols
from numpyro_bnp.coordinates import LogitBeta


class Failures(bnp.families.Family):
    """Counts of failures before a success, with a Beta(a, b) prior on its probability."""

    event_dims = {"a": 0, "b": 0}

    def __init__(self, a, b):
        self.a, self.b = jnp.asarray(a, float), jnp.asarray(b, float)

    def atoms(self, sample, law):
        return {"logits": sample("raw_logits", LogitBeta(law.a, law.b, 0.0))}

    def kernel(self, atom):
        return dist.Geometric(logits=atom["logits"])

    def statistics(self, rows, weights):
        return {"size": weights.sum(1), "total": (weights * rows.value).sum(1)}

    def posterior(self, statistics):
        return self.replace(a=self.a + statistics["size"], b=self.b + statistics["total"])

    def log_marginal(self, statistics):
        law = self.posterior(statistics)
        return betaln(law.a, law.b) - betaln(self.a, self.b)

    def expected_log_likelihood(self, rows):
        success, failure = (digamma(x) - digamma(self.a + self.b) for x in (self.a, self.b))
        return success[:, None] + failure[:, None] * rows.value


class FiniteDirichlet(bnp.processes.Process):
    """Symmetric Dirichlet weights, with ``share`` for each atom, written through beta sticks."""

    event_dims = {"share": 0}

    def __init__(self, share, base):
        self.share = jnp.asarray(share, float)
        super().__init__(base)

    def log_weights(self, sample, counts):
        given = self.share[..., None] + counts
        later = jnp.cumsum(given[..., ::-1], -1)[..., ::-1][..., 1:]
        logits = sample("sticks", LogitBeta(given[..., :-1], later, 0.0).to_event(1))
        zero = jnp.zeros_like(logits[..., :1])
        taken = jnp.concatenate([jax.nn.log_sigmoid(logits), zero], -1)
        left = jnp.concatenate([zero, jax.nn.log_sigmoid(-logits).cumsum(-1)], -1)
        return taken + left

    def log_prob_counts(self, counts):
        def log_multisets(kinds, n):
            return gammaln(kinds + n) - gammaln(kinds) - gammaln(n + 1)

        each = log_multisets(self.share[..., None], counts).sum(-1)
        return each - log_multisets(self.share * counts.shape[-1], counts.sum(-1))


def counts_model(share, a, b, size):
    def model(y):
        G = bnp.measure("G", FiniteDirichlet(share, Failures(a, b)), truncation=size)
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", bnp.Mixture(G), obs=y)

    return model


@pytest.mark.slow
def test_gibbs_matches_enumeration_with_a_new_family_and_process():
    y, share, a, b, size = np.array([0, 1, 4, 15]), 0.6, 1.5, 2.0, 4

    def log_prior(labels):
        urn = [share + (labels[:i] == k).sum() for i, k in enumerate(labels)]
        return np.log(urn / (size * share + np.arange(len(labels)))).sum()

    def log_marginal(block):
        def joint(p):  # SciPy's geometric law counts the success too.
            return stats.beta.pdf(p, a, b) * stats.geom.pmf(y[block] + 1, p).prod()

        return np.log(integrate.quad(joint, 0, 1, epsabs=0)[0])

    exact, _ = exact_partitions(len(y), size, log_prior, log_marginal)
    model = counts_model(share, a, b, size)
    mcmc = fit(bnp.AutoGibbs(model, split_merge=1.0), y, draws=20_000, extra_fields=("labels.y",))
    fields = mcmc.get_extra_fields()
    assert_partitions(fields["labels.y"], exact)
    for move in "G_split", "G_merge", "G_order":
        assert fields["accepted"][move].sum() > 0, move


@pytest.mark.slow
def test_natural_svi_finds_two_clusters_with_a_new_family_and_process():
    truth, probs = np.repeat([0, 1], [300, 200]), np.array([0.5, 0.001])
    y = np.random.default_rng(0).geometric(probs[truth]) - 1
    result = vi(counts_model(0.1, 0.5, 0.5, 8), y)

    losses = np.asarray(result.losses)
    assert np.isfinite(losses).all() and losses[-1] < losses[0]
    assert np.diff(losses).max() <= 1e-5 * abs(losses[-1])  # Rounding in float32.

    counts = np.asarray(result.counts["G"])
    largest = np.argsort(-counts)[:2]
    assert counts[largest].sum() > len(y) - 1
    np.testing.assert_allclose(counts[largest], np.bincount(truth), atol=10)
    logits = result.sample_posterior(KEY, 500)["G_logits"][:, largest]
    # Either estimate has a relative standard error of at most 1 / sqrt(200), or 7%.
    np.testing.assert_allclose(jax.nn.sigmoid(logits).mean(0), probs, rtol=0.25)


class Coins(protocols.SplitMerge):
    """A split tosses a fair coin for each row."""

    name = "coins"

    def propose(self, keys, clusters, partition, pair):
        drawn = partition.labels["y"]
        inside = jnp.isin(clusters.terms["y"].labels_in_pool(drawn.labels, pair.pool), pair.labels)
        leaves = pair.split & jax.random.bernoulli(keys(), shape=inside.shape)
        new = jnp.where(inside, jnp.where(leaves, pair.second, pair.first), drawn.labels)
        labels, log_odds = {"y": drawn._replace(labels=new)}, inside.sum() * jnp.log(2.0)
        return protocols.Candidate.of_labels(keys(), clusters, partition, pair, labels, log_odds)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
@pytest.mark.parametrize("kind", ["one measure", "masked rows", "hierarchy"])
def test_a_new_split_merge_alone(kind):
    y = hierarchies.Y
    if kind == "hierarchy":
        model, exact = hierarchies.two_levels, hierarchies.oracle(hierarchies.two_levels)
    else:
        model = mixture_model(NORMAL, 4, 1.0)
        exact = exact_partitions(5, 4, stick_prior(4, 1.0), lambda b: student_marginal(y[b]))[0]
    if kind == "masked rows":
        y = np.r_[y, np.zeros(4)]

        def model(y):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 4)
            numpyro.sample("y", bnp.Mixture(G).expand([9]).mask(np.arange(9) < 5), obs=y)

    assert_partitions(moves.chain_of(Coins(4.0), model, (y,), 20_000)[:, :5], exact)


def test_a_new_split_merge_has_its_own_counters_and_says_why_it_cannot_run():
    kernel = bnp.AutoGibbs(mixture_model(), moves=[Coins()], verbose=False)
    state = jax.eval_shape(lambda: kernel.init(KEY, 1, None, (hierarchies.Y,)))
    assert {"G_split", "G_coins_split", "G_coins_merge"} <= state.accepted.keys()
    assert str(kernel.plan).endswith("split-merge, coins")
    model = mixture_model(dist.Normal(), 4, 1.0, dist.Normal)
    with pytest.raises(ValueError, match=r"'coins', which can run on no.*not a conjugate family"):
        bnp.AutoGibbs(model, moves=[Coins()]).init(KEY, 1, None, (hierarchies.Y,))
    with pytest.raises(ValueError, match="Nameless needs a name"):
        bnp.AutoGibbs(model, moves=[type("Nameless", (protocols.SplitMerge,), {"propose": 0})()])


def test_a_malformed_split_merge_is_refused():
    class Malformed(Coins):
        def propose(self, keys, clusters, partition, pair):
            labels, log_odds = self.parts(partition.labels["y"])
            return protocols.Candidate.of_labels(
                keys(), clusters, partition, pair, {"y": labels}, log_odds
            )

    def sweep(parts):
        move, args = Malformed(), (hierarchies.Y,)
        move.parts = parts
        kernel = bnp.AutoGibbs(mixture_model(), moves=[move], split_merge=0, verbose=False)
        jax.eval_shape(lambda: kernel.sample(kernel.init(KEY, 1, None, args), args, {}))

    with pytest.raises(ValueError, match=r"the form of partition\.labels"):
        sweep(lambda drawn: (drawn.labels, 0.0))
    with pytest.raises(ValueError, match="log_odds must be a scalar"):
        sweep(lambda drawn: (drawn, jnp.zeros(5)))
    with pytest.raises(ValueError, match=r"rate.*not negative"):
        Coins(-1)
