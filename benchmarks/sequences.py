"""The infinite hidden Markov model beside hmmlearn, dynamax and NumPyro's scan."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import KEY, Clock
from numpyro.contrib.control_flow import scan

import numpyro_bnp as bnp


def simulate(length, size):
    """Unit normals 3 apart, whose state is drawn afresh at one step in ten."""
    rng = np.random.default_rng(0)
    states = rng.integers(size, size=length)[np.cumsum(rng.random(length) < 0.1)]
    means = 3.0 * np.arange(size)
    y = rng.normal(means[states]).astype(np.float32)
    transitions = 0.9 * np.eye(size) + 0.1 / size
    return y, (transitions[0], transitions, means)


def sticky_model(y, size):
    base = bnp.families.Normal.from_data(y, width=0.1)

    def model(y):
        gamma, alpha = (numpyro.sample(name, dist.Gamma(2.0, 0.5)) for name in ("gamma", "alpha"))
        kappa = numpyro.sample("kappa", dist.Gamma(2.0, 0.05))
        G0 = bnp.measure("G0", bnp.DirichletProcess(gamma, base), size)
        P = bnp.measure("P", bnp.MarkovTransitions(alpha, G0, kappa))
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=y.shape[-1]), obs=y)

    return model


def sweep(_):
    y, (initial, transitions, means) = simulate(100_000, 20)
    compiling, seconds = harness.sweep_seconds(sticky_model(y, 20), y, 200)
    print(f"a sweep: {1e3 * seconds:.1f} ms, after {compiling:.0f} s of compilation")
    if harness.installed("hmmlearn"):
        from hmmlearn.hmm import GaussianHMM

        peer = GaussianHMM(20, "diag", implementation="scaling")
        peer.startprob_, peer.transmat_ = initial, transitions
        peer.means_, peer.covars_ = means[:, None], np.ones((20, 1))
        theirs = harness.median_seconds(lambda: peer.score(y[:, None].astype(float)))
        harness.report("A sweep of 100,000 steps, s", seconds, "hmmlearn's score", theirs)


def million(_):
    y = simulate(1_000_000, 20)[0]
    seconds = harness.sweep_seconds(sticky_model(y, 20), y, 50)[1]
    print(
        f"a million steps: {1e3 * seconds:.0f} ms a sweep, peak {harness.peak_gigabytes():.2f} GB"
    )


def log_prob(parameters, y):
    initial, transitions, means = parameters
    with bnp.handlers.fix(name="G0", weights=initial, atoms=means):
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, dist.Normal()))
    with bnp.handlers.fix(name="P", weights=transitions):
        P = bnp.measure("P", bnp.MarkovTransitions(1.0, G0))
    return bnp.HiddenMarkov(P, dist.Normal, num_steps=len(y)).log_prob(y)


def gradient_seconds(name, fn, length, size):
    y, parameters = jax.device_put(simulate(length, size))
    fn = jax.jit(jax.value_and_grad(fn))
    with Clock() as clock:
        value = float(fn(parameters, y)[0])
    seconds = harness.median_seconds(lambda: fn(parameters, y), 21)
    print(f"{name}: {value:.2f} in {1e3 * seconds:.2f} ms + {clock.compiling:.1f} s compiling")
    return seconds


def dynamax(_):
    ours = gradient_seconds("value and gradient", log_prob, 100_000, 20)
    if harness.installed("dynamax"):
        from dynamax.hidden_markov_model.inference import hmm_filter

        def peer(parameters, y):
            table = dist.Normal(parameters[2]).log_prob(y[:, None])
            return hmm_filter(*parameters[:2], table).marginal_loglik

        theirs = gradient_seconds("dynamax", peer, 100_000, 20)
        harness.report("A gradient of 100,000 steps, s", ours, "dynamax", theirs)


def enumeration(_):
    ours = gradient_seconds("value and gradient", log_prob, 1000, 15)
    if harness.installed("funsor"):
        from numpyro.contrib import funsor

        def model(parameters, y):
            def step(state, y):
                state = numpyro.sample("state", dist.Categorical(parameters[1][state]))
                numpyro.sample("y", dist.Normal(parameters[2][state]), obs=y)
                return state, None

            scan(step, jnp.int32(0), y)

        def peer(*args):
            summed = funsor.enum(funsor.config_enumerate(numpyro.handlers.seed(model, KEY)), -1)
            return funsor.log_density(summed, args, {}, {})[0]

        theirs = gradient_seconds("scan with enumeration", peer, 1000, 15)
        harness.report("A gradient of 1,000 steps, s", ours, "NumPyro's scan", theirs)


if __name__ == "__main__":
    harness.main(sweep, dynamax, enumeration, million)
