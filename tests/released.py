"""What version 0.1.0 is asked, both when its answers are stored and when they are checked.

The models must stay as they are, since the files in ``data/released`` came from them.
"""

import inspect
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import log_likelihood

import numpyro_bnp as bnp

FOLDER, KEY = Path(__file__).parent / "data/released", jax.random.key(0)
NORMAL = bnp.families.Normal(0.0, 0.01, 3.0, 0.5)


def parameters(function):
    """Each public parameter's name, kind and default, as in ``"loss KEYWORD_ONLY 'vi'"``."""
    if inspect.isclass(function):  # NumPyro's metaclass hides a distribution's own signature
        function = function.__new__ if function.__init__ is object.__init__ else function.__init__
    if inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
        return []  # inherited from Python itself
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" {_show(p.default)}")
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls") and not p.name.startswith("_")
    ]


def _show(default):
    return "a function" if inspect.isroutine(default) else repr(default)


def mixture(y):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 4.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, NORMAL), 8)
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def topics(y):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    G0 = bnp.measure("G0", bnp.DirichletProcess(0.5, bnp.families.Categorical([0.3] * 9)), 8)
    with numpyro.plate("docs", len(y)):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
        numpyro.sample("y", bnp.BagOfWords(G), obs=y)


def hmm(y):
    kappa = numpyro.sample("kappa", dist.Gamma(2.0, 0.2))
    G0 = bnp.measure("G0", bnp.DirichletProcess(0.5, NORMAL), 8)
    P = bnp.measure("P", bnp.MarkovTransitions(2.0, G0, kappa))
    with numpyro.plate("sequences", len(y)):
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=y.shape[1]), obs=y)


SAVED = {"mixture": mixture, "topics": topics, "hmm": hmm}


def answers(name, samples, y):
    """The calls after a fit. Only those named ``rough_*`` change with the random stream."""
    model = SAVED[name]
    found = {"log_likelihood": jax.jit(lambda s: log_likelihood(model, s, y)["y"])(samples)}
    if name == "mixture":
        clusters = bnp.clusters(KEY, model, samples, y)
        found["labels"], found["rough_weights"] = clusters.labels, clusters.weights.mean(0)
        found["rough_loc"] = clusters.atoms["loc"].mean(0)
    elif name == "topics":
        # The stored shares are the root's weights, which serve if the draws have no lower level.
        of_root = {site: x for site, x in samples.items() if site.startswith("G0_")}
        live = bnp.topics(of_root, "G0", min_share=0.05)
        found |= {"shares": live.shares, "probs": live.probs, "atoms": live.atoms}
    else:
        for call in bnp.best_paths, bnp.state_marginals, bnp.step_log_likelihood:
            found[call.__name__] = call(model, samples, y)["y"]
    return found


def contents(name, fit):
    """What can be read from a variational fit."""
    found = {"losses": fit.losses} | {f"params.{n}": x for n, x in fit.params.items()}
    found |= {f"counts.{n}": x for n, x in fit.counts.items()}
    if name == "topics":
        live = bnp.topics(fit, "G0")
        # The stored shares are the root's weights. Today's are those of ``counts``.
        found |= {"shares": fit._mean_law("G0")[0][live.atoms], "probs": live.probs}
    return found


def continued(name, fit, y):
    engine = bnp.NaturalSVI(SAVED[name], moves=False, tolerance=0)
    return engine.run(KEY, 2, y, init_state=fit, progress_bar=False)


Y, PAIRS = np.array([-1.0, 0.0, 2.0]), np.array([[1, 0], [2, 1], [0, 1]])
GROUP, COVER = np.array([0, 1, 1]), np.array([[1, 1, 0], [0, 1, 1]])
DP, FAMILIES = bnp.DirichletProcess, bnp.families


def _rows(process, y=Y, pick=lambda G: G, likelihood=bnp.Mixture, **options):
    def model():
        G = bnp.measure("G", process, 6)
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", likelihood(pick(G), **options), obs=y)

    return model


def _hierarchy():
    G0 = bnp.measure("G0", DP(1.0, NORMAL), 4)
    with numpyro.plate("groups", 2):
        G = bnp.measure("G", DP(1.0, G0))
    numpyro.sample("y", bnp.Mixture(G[GROUP]), obs=Y)


def _nested(shared):
    def model():
        atoms = bnp.measure("G", DP(1.0, NORMAL), 4) if shared else NORMAL
        Q = bnp.measure("Q", DP(1.0, DP(1.0, atoms)), (3, 4))
        numpyro.sample("y", bnp.NestedMixture(Q, GROUP), obs=Y)

    return model


#: One model of each kind, with its data inside.
KINDS = {
    "mixture": lambda: mixture(Y),
    "topics": lambda: topics(np.eye(2, 9, dtype=int)),
    "hmm": lambda: hmm(Y[None]),
    "hierarchy": _hierarchy,
    "nested": _nested(False),
    "nested_shared": _nested(True),
    "spatial": _rows(
        bnp.SpatialNormalizedGammaProcess([1.0] * 3, COVER, NORMAL), pick=lambda G: G[GROUP]
    ),
    "gamma": _rows(
        bnp.GammaProcess([1.0] * 3, NORMAL), pick=lambda G: G.restrict(COVER).normalize()[GROUP]
    ),
    "genotypes": _rows(
        DP(1.0, dist.Bernoulli(0.5).expand([2]).to_event(1)), PAIRS, likelihood=bnp.Genotype
    ),
    "kernel": _rows(DP(1.0, dist.Normal()), kernel=dist.Normal),
}
_PROCESSES = {
    "pitman_yor": bnp.PitmanYorProcess(1.0, 0.3, NORMAL),
    "sticks": bnp.StickBreakingProcess(1.0, 2.0, NORMAL),
    "inverse_gaussian": bnp.NormalizedInverseGaussianProcess(1.0, NORMAL),
}
_BASES = {
    "diagonal_normal": FAMILIES.DiagonalNormal.from_data(PAIRS, width=0.4),
    "multivariate_normal": FAMILIES.MultivariateNormal.from_data(PAIRS, width=0.4),
    "linear_regression": FAMILIES.LinearRegression.from_data(Y, PAIRS, width=0.4),
    "multivariate_regression": FAMILIES.MultivariateRegression.from_data(
        PAIRS, Y[:, None], width=0.4
    ),
    "poisson": FAMILIES.Poisson.from_data(GROUP, width=1.0),
    "bernoulli": FAMILIES.Bernoulli.from_data(COVER),
    "multinomial": FAMILIES.Multinomial.from_data(PAIRS),
    "dict": {"loc": dist.Normal(), "scale": dist.HalfNormal()},
}
#: Lone measures, which differ from those above in their sites alone.
MEASURES = {
    name: lambda process=process: bnp.measure("G", process, 6)
    for name, process in (_PROCESSES | {n: DP(1.0, b) for n, b in _BASES.items()}).items()
}


def sites(model):
    """The type and the shape of each site, found without compiling."""
    found = {}

    def run():
        for name, site in handlers.trace(handlers.seed(model, 0)).get_trace().items():
            if site["type"] in ("sample", "deterministic"):
                shape = "observed" if site.get("is_observed") else list(site["value"].shape)
                found[name] = f"{site['type']} {shape}"

    jax.eval_shape(run)
    return found


def fields(model):
    """The shapes of ``AutoGibbs``'s draws and documented extra fields, by their dotted names."""
    kernel, found = bnp.AutoGibbs(model, verbose=False), {}
    state = jax.eval_shape(lambda: kernel.init(KEY, 10, None, (), {}))
    for name in "accept_prob", "num_steps", "diverging":
        found[name] = str(list(getattr(state, name).shape))
    for name in kernel.sample_field, "proposed", "accepted", "num_clusters", "labels":
        found |= {f"{name}.{key}": str(list(x.shape)) for key, x in getattr(state, name).items()}
    return found
