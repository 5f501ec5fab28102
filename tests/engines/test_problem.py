"""A bound problem is the model that was written, and stays so whatever the user changes later."""

import copy
import dataclasses
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL, two_bumps
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import special

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.tracing.analysis import analyse
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.angles import angles_of_atoms
from numpyro_bnp.runtime import compat

Y = two_bumps(12)
X = np.linspace(-1, 1, 12)


def observe(G, y, *kernel, **options):
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G, *kernel, **options), obs=y)


def process(base=NORMAL):
    return bnp.DirichletProcess(numpyro.sample("alpha", dist.Gamma(2.5, 3.0)), base)


def conjugate(y):
    observe(bnp.measure("G", process(), 3), y, missing=X > 0.9)


def hierarchy(y):
    G0 = bnp.measure("G0", process(bnp.families.Normal.from_data(Y)), 3)
    with numpyro.plate("groups", 2):
        G = bnp.measure("G", bnp.DirichletProcess(1.3, G0))
    observe(G[np.array(["a", "b"] * 6)], y, weights=np.arange(12) % 3)


def three_levels(y):
    top = bnp.measure("top", bnp.DirichletProcess(1.5, bnp.measure("G0", process(), 3)))
    observe(bnp.measure("G", bnp.PitmanYorProcess(1.3, 0.2, top)), y)


def function_base(y):
    centre = numpyro.sample("centre", dist.Normal())
    G = bnp.measure("G", process(lambda: centre + numpyro.sample("z", dist.Normal())), 3)
    observe(G, y, lambda atom: dist.StudentT(4.5, atom + numpyro.param("shift", 0.3), 1.2))


def kernel_with_a_latent(y):
    noise = numpyro.sample("noise", dist.Uniform(0.1, 1 + numpyro.sample("top", dist.HalfNormal())))
    G = bnp.measure("G", process(dist.Normal()), 3)
    observe(G, y, lambda atom, x: dist.Normal(atom * x, noise), covariates=X)


class Undeclared(dist.Distribution):
    """JAX knows nothing of its attributes, and it reads its data with SciPy."""

    support = dist.constraints.real

    def __init__(self, rate):
        self.rate = rate
        super().__init__()

    def log_prob(self, value):
        return -self.rate * special.gammaln(np.abs(value) + 1)


def ordinary_sites(y):
    with handlers.reparam(config={"level": LocScaleReparam(0)}):
        level = numpyro.sample("level", dist.Normal(1.5, 2.5))
    numpyro.sample("odd", Undeclared(jnp.exp(level)), obs=y)

    def step(last, value):
        return numpyro.sample("series", dist.Normal(level * last), obs=value), None

    scan(step, 0.0, jnp.asarray(y))
    with handlers.scale(scale=0.7):
        numpyro.factor("penalty", -(level**2))


MODELS = {
    "conjugate": conjugate,
    "hierarchy": hierarchy,
    "three levels": three_levels,
    "function base": function_base,
    "kernel": kernel_with_a_latent,
    "ordinary": ordinary_sites,
    "scope": handlers.scope(conjugate, "a", "."),
    "fixed": bnp.handlers.fix(conjugate, "G", weights=[0.5, 0.3, 0.2]),
    "labels": bnp.handlers.instantiate(conjugate),
}


def everything(program, evidence):
    keys = Keys(KEY)
    run = program.run(draw=lambda site: site["fn"].sample(keys()), evidence=evidence)
    densities = {name: run.log_prob(name) for name in run.sites}
    terms = {name: run.sampled_term(name).log_prob() for name in run.likelihoods}
    return run.latents, run.records, densities, terms


def assert_same(a, b):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-4, atol=1e-5), a, b)


@pytest.mark.parametrize("name", MODELS)
def test_a_recording_gives_what_the_model_gives(name):
    program = Program(MODELS[name], (Y,))
    problem = Problem.of(program, copies=True)
    assert problem.fitted.recording is not None
    assert analyse(problem.fitted.unchanged()) == problem.structure
    nodes = problem.structure.nodes.items()
    roots = {n: x for n, x in nodes if x.collapsed and len(x.levels) == 1}
    evidence = {n: (jnp.array([4.0, 0.0, 8.0]), None) for n in roots}
    played = jax.jit(lambda problem: everything(problem.program, evidence))(problem)
    assert_same(played, jax.jit(lambda: everything(program, evidence))())


def test_a_step_reads_its_data_and_priors_only_from_its_argument():
    def lowered(y):
        base, x = bnp.families.Normal.from_data(y), y**2

        def model():
            observe(bnp.measure("G", bnp.DirichletProcess(y.std(), base), 3), y)
            numpyro.sample(
                "z", dist.Normal(numpyro.sample("b", dist.Cauchy(0, y.max())) * x), obs=y
            )

        kernel = bnp.AutoGibbs(model, verbose=False)
        gibbs = kernel._steps(problem := kernel._bind(Program(model)), 10)
        state = jax.eval_shape(gibbs.init, KEY, problem, {})[0]
        return jax.jit(gibbs.step).lower(state, problem).as_text()

    assert lowered(Y) == lowered(3 * Y[::-1] + 0.1)


def test_a_model_that_cannot_be_recorded_is_called():
    class Closing(Undeclared):
        def log_prob(self, value):
            return self.rate(value)

    def model(y):
        level = numpyro.sample("level", dist.Normal())
        numpyro.sample("y", Closing(lambda value: -((value - level) ** 2)), obs=y)

    problem = Problem.of(Program(model, (Y,)))
    assert problem.fitted.recording is None
    assert_allclose(problem.program.run({"level": 1.0}).log_prob("y"), -((Y - 1) ** 2), rtol=1e-5)


@pytest.fixture
def variables():
    return {"y": Y.copy(), "base": NORMAL, "rate": 3.0, "noise": 1.5}


def reading(variables):
    def model(y=None):
        alpha = numpyro.sample("alpha", dist.Gamma(2.0, variables["rate"]))
        G = bnp.measure("G", bnp.DirichletProcess(alpha, variables["base"]), 3)
        rows = variables["y"] if y is None else y
        observe(G, rows, lambda atom: dist.Normal(atom["loc"], variables["noise"]))

    return model


CHANGES = {
    "data in place": lambda variables: variables["y"].fill(0),
    "other data": lambda variables: variables.update(y=Y[:5]),
    "kernel": lambda variables: variables.update(noise=2.5),
    "base": lambda variables: variables.update(base=bnp.families.Normal(3.0, 0.1, 2.0, 1.0)),
    "base of other features": lambda variables: variables.update(
        base=bnp.families.DiagonalNormal(np.zeros(2), 0.1, 2.0, 1.0)
    ),
    "prior": lambda variables: variables.update(rate=4.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_do_not_reach_a_fit(variables, change):
    program = Program(reading(variables))
    fitted = Problem.of(program).fitted
    on_fitted, on_new = everything(program, {}), everything(Program(program.model, (X,)), {})
    CHANGES[change](variables)
    assert_same(everything(fitted.unchanged(), {}), on_fitted)
    if change in ("base", "base of other features", "prior"):
        assert_same(everything(fitted.unchanged().with_arguments((X,), {}), {}), on_new)
    else:
        with pytest.raises(ValueError, match=r"\['y'\] have changed since the fit"):
            fitted.unchanged().with_arguments((X,), {})


def test_a_change_to_an_array_that_was_too_large_to_copy_is_refused(variables, monkeypatch):
    monkeypatch.setattr("numpyro_bnp.data.copies._MOST_COPIED_BYTES", 8)
    variables["y"] = Y.astype(np.float32)
    fitted = Problem.of(Program(reading(variables))).fitted
    fitted.unchanged()
    variables["y"][0] += 1
    with pytest.raises(ValueError, match="have changed since the fit"):
        fitted.unchanged()


def test_a_copy_of_a_fit_keeps_its_priors(variables):
    fitted = Problem.of(Program(reading(variables))).fitted
    before = everything(fitted.unchanged(), {})
    CHANGES["prior"](variables)
    for again in copy.deepcopy(fitted), pickle.loads(cloudpickle.dumps(fitted)):
        assert_same(everything(again.unchanged(), {}), before)


def test_a_change_within_a_jitted_helper_is_refused():
    def helper(x):
        return jax.jit(lambda slope: slope * x)

    def model():
        numpyro.sample("y", dist.Normal(mean(numpyro.sample("slope", dist.Normal()))), obs=Y)

    mean = helper(X)
    fitted = Problem.of(Program(model)).fitted
    mean = helper(X.copy())
    fitted.source()
    mean = helper(-X)
    with pytest.raises(ValueError, match=r"\['y'\] have changed"):
        fitted.source()


SETTINGS = {
    "validation": lambda: compat.validation(not compat.validates()),
    "printing": lambda: np.printoptions(precision=2, legacy="1.13"),
    "no jit": jax.disable_jit,
    "precision": lambda: jax.enable_x64(not jax.enable_x64.value),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_is_no_change_to_the_model(setting):
    fitted = Problem.of(Program(kernel_with_a_latent, (Y,))).fitted
    assert fitted.fingerprint
    with SETTINGS[setting]():
        assert fitted.source().model is kernel_with_a_latent


def test_a_handler_around_the_fit_is_no_change_to_the_model():
    with handlers.condition(data={"alpha": 1.5}):
        problem = Problem.of(Program(conjugate, (Y,)))
        assert "alpha" not in problem.structure.latents
        assert problem.fitted.unchanged().model is conjugate
    with handlers.seed(rng_seed=1):
        assert Problem.of(Program(conjugate, (Y,))).fitted.recording is not None


def test_a_pickled_fit_is_read_without_running_its_model(monkeypatch):
    fitted = Problem.of(Program(conjugate, (Y,))).fitted
    stored = pickle.dumps((fitted, fitted.unchanged()))
    monkeypatch.delitem(globals(), "process")
    read, program = pickle.loads(stored)
    assert read.fingerprint == fitted.fingerprint
    for x in read.unchanged(), program:  # with no source, its draws are checked by their numbers
        assert x.model is conjugate and x.source is None


def test_a_users_distribution_keeps_its_constants():
    @dataclasses.dataclass(slots=True)
    class Options:
        power: int = 2

    class Own(dist.Distribution):
        arg_constraints = {"loc": dist.constraints.real, "rate": dist.constraints.positive}
        support = dist.constraints.real

        def __init__(self, loc, rate):
            self.loc, self.rate, self.options = loc, rate, Options()
            super().__init__()

        def log_prob(self, value):
            return np.log(self.rate) - self.rate * (value - self.loc) ** self.options.power

    def model(y):
        observe(bnp.measure("G", process(dist.Normal()), 3), y, lambda atom: Own(atom, 1.7))

    program = Program(model, (Y,))
    played = jax.jit(lambda problem: everything(problem.program, {}))(Problem.of(program))
    assert_same(played, jax.jit(lambda: everything(program, {}))())


def test_a_recording_knows_the_angles_of_a_function_base():
    def model(y):
        centre = numpyro.sample("centre", dist.Normal())
        G = bnp.measure("G", process(lambda: numpyro.sample("z", dist.VonMises(centre, 1.0))), 3)
        observe(G, y, lambda atom: dist.Normal(jnp.cos(atom)))

    program = Problem.of(Program(model, (Y,))).fitted.unchanged()
    assert program.survey(lambda run: angles_of_atoms(run, "y")) == pytest.approx({"atom": -np.pi})


def test_binding_within_a_trace_keeps_none_of_its_tracers():
    found = []
    with jax.checking_leaks():
        jax.eval_shape(lambda: found.append(Problem.of(Program(function_base, (Y,)))))
    assert_allclose(found[0].fitted.recording.initial_params["shift"], 0.3)


def test_many_rows_are_kept_once_in_each_precision():
    def model(y):
        observe(bnp.measure("G", process(), 3), y)

    problem = Problem.of(Program(model, (np.linspace(0, 1, 5000),)), copies=True)
    large = [x for x in jax.tree.leaves(problem) if np.size(x) == 5000]
    assert sorted(x.dtype.name for x in large) == ["float32", "float64"]
    assert any(np.shares_memory(x, problem.fitted.program.args[0]) for x in large)


def test_a_closure_that_changes_in_place_is_seen_before_any_collection_of_garbage():
    shift = np.zeros(3)

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()) + shift), obs=0.0)

    found = set()
    for value in range(6):
        shift[0] = value
        found.add(Problem.of(Program(model)).fitted.fingerprint["y"])
    assert len(found) == 6
