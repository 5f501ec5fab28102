"""Both engines against the log density of random models, by identities that need no chain.

Write x for the sites that an engine updates in closed form, u for the other sites and the params,
and z for the labels. The joint p(x, u, z, y) is NumPyro's ``log_density`` of the model, times label
probabilities that the model writes out by hand. It owes nothing to the engines.

AutoGibbs draws z, moves u under some density t(u), and draws x from some law c(x | u). It is right
if z has the joint's probabilities, and if log p - log t - log c is the same at every x and u. Table
counts, where a child measure has them, join p with their law given the rest, which is Antoniak's.

NaturalSVI has label probabilities r and a law q(x | u). Its update is the best q given r if
E_r[log p] - log q is the same at every x. Once updates change nothing, that constant and the
entropy of r add up to the ELBO at a point mass on u, whose slope the other updates must climb.
Only the first of these holds with table counts, and only for sites other than those weights.

Only ``gibbs_sweep`` and ``variational_step`` know the engines' internals.
"""

import functools
import re
from contextlib import ExitStack
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from random_models import DECKS, Part, RandomModel, Reference, compiled, compose, deal
from scipy.special import entr

import numpyro_bnp as bnp

pytestmark = pytest.mark.usefixtures("x64")

QUICK, WIDE = 9, 90
# Rounding leaves about 1e-13 in an identity, and a central difference adds about STEP ** 2.
TOLERANCE, STEP, SLOPE_TOLERANCE = 1e-8, 1e-4, 1e-5


def replaced(stand_ins):
    stack = ExitStack()
    for name, stand_in in stand_ins.items():
        stack.enter_context(mock.patch(f"numpyro_bnp.{name}", stand_in))
    return stack


def gibbs_sweep(model):
    """The closed-form sites, and a real sweep whose random steps all go where they are told.

    From constrained values ``start``, the sweep ends at ``end``, or unconstrained at ``point``. It
    reports the rise in log t, the value of log c, and its labels and tables with their laws.
    """
    from numpyro_bnp.engines.gibbs.plan import Plan
    from numpyro_bnp.engines.gibbs.state import GibbsState
    from numpyro_bnp.engines.gibbs.sweep import Sweep
    from numpyro_bnp.engines.program import Program
    from numpyro_bnp.engines.tracing.analysis import analyse

    program, settings = Program(model), bnp.AutoGibbs(model, split_merge=0)._settings
    structure = analyse(program)
    with replaced(
        {"models.mixture.gibbs.choice._MOST_ROWS_COLLAPSED": 0}
    ):  # no move may change the labels
        plan, roots = Plan.make(structure, settings), structure.roots.values()
    terms = [site for root in roots for site in root.terms]
    children = [n for root in roots for n in root.levels[:0:-1] if structure.nodes[n].collapsed]
    explicit = {s: name for s, name in structure.label_sites.items() if name in structure.latents}

    def run(start, end, point):
        out = {"log t": 0.0, "log c": 0.0, "label laws": {}, "table laws": {}, "empty": {}}
        sliced = iter(plan.sliced)

        def categorical(uniforms, logits):
            out["label laws"][terms[len(out["label laws"])]] = jax.nn.softmax(logits, 0).T
            return (jax.nn.softmax(logits, 0).cumsum(0) < uniforms).sum(0, dtype=jnp.int32)

        def draw_tables(key, parameters, counts):
            out["table laws"][children[len(out["table laws"])]] = parameters
            return jnp.ceil(0.6 * counts)

        def reorder(key, clusters, counts):
            return jnp.roll(jnp.arange(clusters.measure.truncation), 1)[None], jnp.ones(1, bool)

        def slice_step(key, log_t, old, size):
            new = point[next(sliced)]
            out["log t"] += jnp.diff(jax.vmap(log_t)(jnp.stack([old, new])))[0]
            return new

        def nuts(key, potential, old, sizes, *_):
            new = {name: point[name] for name in old}
            out["log t"] -= potential(new)  # which is measured from the old position
            out["empty"] = {name: size == 0 for name, size in sizes.items()}
            return new, mock.Mock(accept_prob=1.0, _asdict=dict)

        def draw_site(key, site, structure):
            if site["name"] in structure.conjugate_sites:
                out["log c"] += site["fn"].log_prob(end[site["name"]]).sum()
            return end[site["name"]]

        labels = {site: jnp.zeros(model.parts[site[1:]].rows, jnp.int32) for site in terms}
        start = start | {name: labels[site] for site, name in explicit.items()}
        state = GibbsState(**dict.fromkeys(GibbsState._fields, 0))._replace(
            z=start,
            local={},
            num_warmup=jnp.int32(0),
            labels=labels,
            held=dict.fromkeys(structure.roots, 0),
            rng_key=KEY,
            seen={},
        )
        rng = np.random.default_rng(model.seed)
        stand_ins = {
            "models.mixture.rows.open_uniform": lambda _, shape: rng.random(shape),
            "models.mixture.rows.categorical": categorical,
            "ops.tables.draw_tables": draw_tables,
            "models.mixture.gibbs.order.reorder": reorder,
            "engines.gibbs.sweep.slice_step": slice_step,
            "engines.gibbs.sweep.nuts_step": nuts,
            "engines.gibbs.sweep.adapt": lambda *_: None,
            "engines.conjugate.draw_site": draw_site,
        }
        with replaced(stand_ins):
            state = (sweep := Sweep(program, plan, settings, state))()
        tables = {n: x for part in sweep.partitions.values() for n, x in part.tables.items()}
        return out | {"labels": state.labels, "tables": tables, "values": state.z}

    return structure.conjugate_sites, run


def variational_step(model):
    """The closed-form sites, the children with tables, a blank q, and two functions of a q.

    Both hold u at an unconstrained ``point``. One gives the ELBO less the entropy of u, the slopes
    that the updates of u follow, r and the updated q. The other gives log q at some ``values``.
    """
    from numpyro_bnp.core.summaries import Summary, no_statistics
    from numpyro_bnp.engines.program import Program, placeholder
    from numpyro_bnp.engines.tracing.analysis import analyse
    from numpyro_bnp.engines.variational import levels, state
    from numpyro_bnp.engines.variational.objective import Objective
    from numpyro_bnp.models.mixture.variational.expectation import expect_rows

    stepper = bnp.NaturalSVI(model)._prepare(Program(model))
    layout, program = stepper.layout, stepper.source.problem.program
    structure, target = layout.structure, Objective(layout, program)
    terms = [site for root in structure.roots.values() for site in root.terms]
    true_rows = analyse(Program(model)).num_rows  # the rest are padding
    children = [n for n, node in structure.nodes.items() if node.collapsed and not node.levels]

    def at(q, point):
        def masses(names):
            scales = {name: jnp.full(point[name].shape, -40.0) for name in names}
            return state.Normals({name: point[name] for name in names}, scales)

        learned = state.Learned(masses(layout.sampled), {n: point[n] for n in layout.constraints})
        return state.State(q, masses(layout.integrated), learned, None)

    def elbo(point, q):
        now, r, slopes = at(q, point), [], {}

        def watch(term, means):
            r.append(term.responsibilities(term.rows, means.law)[0].T)
            return expect_rows(term, means)

        def hold(integrand, normals):
            slope, rest = jax.grad(integrand, has_aux=True)(normals.loc)
            slopes.update(slope)
            return normals, rest

        stand_ins = {
            "models.mixture.term.expect_rows": watch,
            "engines.variational.concentrations.improve": hold,
        }
        with replaced(stand_ins):
            value, found = target.targets(KEY, now)
        value -= now.concentrations.entropy() + now.learned.normals.entropy()
        r = {site: x[: true_rows[site]] for site, x in zip(terms, r, strict=True)}
        return value, (slopes, r, found.summaries)

    def step(q, point):
        (value, (slopes, r, q)), others = jax.value_and_grad(elbo, has_aux=True)(point, q)
        return value, others | slopes, r, q

    def log_q(q, point, values):
        evidence = levels.evidence(structure, target.centre(at(q, point)), q)
        params = {name: values[name] for name in layout.constraints}
        run = program.run(values, params=params, evidence=evidence)
        return sum(run.log_prob(name).sum() for name in structure.conjugate_sites)

    def shapes():
        run, q = program.run(draw=placeholder), {}
        for name, node in structure.nodes.items():
            measure, statistics = run.measure(name), None
            if node.conjugate and node.terms:
                statistics = no_statistics(measure.flat_family, run.term(node.terms[0]).rows)
            q[name] = Summary(measure.group_log_weights, statistics)
        return q

    blank = jax.tree.map(lambda x: np.zeros(x.shape), jax.eval_shape(shapes))
    return structure.conjugate_sites, children, blank, step, log_q


@functools.lru_cache(maxsize=1)
def reference(seed):
    return Reference(RandomModel(seed))


def assert_same(ours, theirs, what, model, tolerance=TOLERANCE):
    error = np.abs(np.asarray(ours) - theirs).max()
    assert error < tolerance, f"Wrong {what}, by {error:.2g}.\n{model}"


def check_gibbs(ref, rng, closed, sweep):
    model, sweep, draw = ref.model, compiled(sweep), functools.partial(ref.point, rng)
    held = {"p": np.log(0.7)} if "p" in ref.sites else {}  # a sampler leaves params as they are
    origin, free = draw() | held, ref.sites.keys() - {*closed, *held}
    before = ref.score(origin)
    start = {name: value for name, value in before["values"].items() if name not in held}
    first = sweep(start, start, origin)
    for site, probs in first["label laws"].items():
        active = model.layout(model.parts[site[1:]])[1]
        expected = np.exp(before["notes"]["labels", site])
        assert_same(probs[active], expected[active], f"label probabilities of {site}", model)
    for name, a in first["table laws"].items():
        assert_same(a, before["notes"]["dirichlet", name], f"law of the tables of {name}", model)
    r = {site: ref.indicators(site, labels) for site, labels in first["labels"].items()}

    def remainder(point):
        end = ref.score(point)["values"]
        out = sweep(start, end, point)
        for name, value in out["values"].items():
            expected = end[name] if name in end else out["labels"][name.removesuffix("_labels")]
            assert_same(value, expected, f"value of {name} after the sweep", model)
        log_p = ref.log_joint(point, r, closed) + ref.log_tables(point, r, first["tables"])
        for name, empty in first["empty"].items():  # the NUTS step integrates these atoms out
            log_p -= ref.score(point)["entry priors"][name].ravel() @ empty.ravel()
        return log_p - out["log t"] - out["log c"]

    constant = remainder(origin)
    for sites, what in [(closed, "closed-form law"), (free, "target of the slice or NUTS step")]:
        assert_same(remainder(draw(origin, sites)), constant, what, model)
    assert_same(remainder(draw() | held), constant, "sweep", model)

    def beyond_prior(point):
        priors = ref.score(point)["priors"]
        return ref.log_joint(point, r, ref.sites) - sum(priors[name] for name in first["empty"])

    # An empty atom that gets a draw from its prior must enter the joint through that prior alone.
    moved = {n: origin[n] + empty.reshape(origin[n].shape) for n, empty in first["empty"].items()}
    assert_same(beyond_prior(origin | moved), beyond_prior(origin), "law of empty atoms", model)


def check_variational(ref, rng, closed, children, q, step, log_q):
    model, draw = ref.model, functools.partial(ref.point, rng)
    step, log_q = compiled(step), compiled(log_q)
    origin, families = draw(), {model.root(name).name for name in children}
    weights = [n for n in closed if n.endswith(("_sticks", "_raw_weights"))]
    exact = [n for n in closed if n not in weights or model.root(n[0]).name not in families]

    def remainder(point, r, q):
        return ref.log_joint(point, r, closed) - log_q(q, point, ref.score(point)["values"])

    def settle(point, q):
        for _ in range(5000):
            old, (elbo, slopes, r, q) = q, step(q, point)
            gaps = jax.tree.map(lambda a, b: np.abs(a - b).max(), old, q)
            if max(jax.tree.leaves(gaps)) < 1e-10:
                return elbo, slopes, r, q
        raise AssertionError(f"The closed-form updates do not settle.\n{model}")

    for _ in range(2):
        *_, r, q = step(q, origin)
        other = draw(origin, exact)
        assert_same(remainder(other, r, q), remainder(origin, r, q), "closed-form update", model)
    if children:
        return
    elbo, slopes, r, q = settle(origin, q)
    assert_same(
        elbo, remainder(origin, r, q) + sum(entr(p).sum() for p in r.values()), "ELBO", model
    )
    for name in sorted(ref.sites.keys() - set(closed)):
        direction = draw()[name]
        ends = [origin | {name: np.array(origin[name] + h * direction)} for h in (STEP, -STEP)]
        slope = (settle(ends[0], q)[0] - settle(ends[1], q)[0]) / (2 * STEP)
        ours = (slopes[name] * direction).sum()
        assert_same(ours, slope, f"slope of the ELBO in {name}", model, SLOPE_TOLERANCE)


ENGINES = {
    "AutoGibbs": (gibbs_sweep, check_gibbs),
    "NaturalSVI": (variational_step, check_variational),
}
SEEDS = [*range(QUICK), *(pytest.param(s, marks=pytest.mark.slow) for s in range(QUICK, WIDE))]


@functools.cache
def attempt(engine, seed):
    """What an engine makes of a model, or None if it refuses the model and names a site."""
    model = RandomModel(seed)
    try:
        return ENGINES[engine][0](model)
    except ValueError as error:
        sites = {
            *reference(seed).sites,
            *(f"y{n}{s}" for n in model.parts for s in ("", "_labels")),
        }
        if sites.isdisjoint(re.findall(r"'(\w+)'", str(error))):
            raise
        return None


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", SEEDS)
def test_updates_agree_with_the_log_density(seed, engine):
    if planned := attempt(engine, seed):
        ENGINES[engine][1](reference(seed), np.random.default_rng(seed), *planned)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("count", [QUICK, pytest.param(WIDE, marks=pytest.mark.slow)])
def test_most_models_are_accepted_and_get_closed_forms(count, engine):
    closed = [planned[0] for seed in range(count) if (planned := attempt(engine, seed))]
    assert len(closed) >= 0.8 * count
    for suffixes, share in [("sticks", 2 / 3), (("loc", "rate"), 1 / 4), ("weights", 1 / 10)]:
        assert sum(any(site.endswith(suffixes) for site in x) for x in closed) >= share * count


def test_the_quick_models_have_every_ingredient():
    models = [compose(seed) for seed in range(QUICK)]
    parts = [part for model in models for part in model]
    inputs = [(slot, x) for part in parts for slot, xs in part.inputs.items() for x in xs]
    assert {len(model) for model in models} == {1, 2, 3}
    assert {part.process for part in parts} == {*DECKS["process"]}
    assert {part.base for part in parts if not part.is_child} == {*DECKS["base"]}
    assert {part.rows for part in parts} == {0, 3, 4}
    assert {part.groups for part in parts if part.is_child} == {0, 2}
    assert {c for p in parts for c in p.handlers} == {*DECKS["rows"], *DECKS["prior"], "scale"}
    assert {slot for slot, x in inputs if isinstance(x, str)} == {*DECKS["slot"]}
    assert {x if isinstance(x, str) else x[1] for _, x in inputs} == {
        *DECKS["hyperparameter"],
        *DECKS["read"],
    }
    assert {deal("reader", seed) for seed in range(QUICK)} == {*DECKS["reader"]}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("method", "complaint"),
    [("log_weights", "Wrong closed-form"), ("log_prob_counts", "Wrong (target|ELBO)")],
)
def test_a_planted_bug_is_found(monkeypatch, engine, method, complaint):
    """Counts that are 0.1% too large, in the weights' posterior or in their marginal likelihood."""
    right = getattr(bnp.DirichletProcess, method)
    monkeypatch.setattr(
        bnp.DirichletProcess, method, lambda *args: right(*args[:-1], 1.001 * args[-1])
    )
    model = RandomModel(0, [Part("G", "Dirichlet", "poisson", 2, 3, 0, {"concentration": ["a"]})])
    adapter, check = ENGINES[engine]
    with pytest.raises(AssertionError, match=complaint):
        check(Reference(model), np.random.default_rng(0), *adapter(model))
