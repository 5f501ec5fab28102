"""Small random models, each built from a seed, and their own log densities.

Every choice is a card dealt from a shuffled deck, which is shuffled again once it runs out. So a
few consecutive seeds meet every card, and further seeds meet them in new combinations.

A closed form that is lost for one reason cannot show that the engines overlook another. So every
other pass through the deck of readers is sparing: a measure that is read has no other reason to
lose its closed forms, and a hyperparameter under a handler is only a concentration. In the passes
between, anything may meet anything.
"""

import functools
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer.util import log_density
from scipy.special import gammaln

import numpyro_bnp as bnp

DECKS = {
    "process": ("Dirichlet", "Pitman-Yor"),
    "base": ("normal", "normal", "poisson", "distribution", "dict", "function"),
    # Where a second measure, H, reads the first. The first three are kinds of base.
    "reader": ("family", "distributions", "function", "concentration", "kernel", "obs or factor")
    + ("nowhere", "no H", "G alone"),
    "read": ("integrate", "weights", "atoms"),
    "third": ("none", "none", "none", "root", "child", "groups"),
    # What a hyperparameter enters, and what it is: a and b are latent sites, and p is a param.
    "slot": ("concentration", "discount", "location", "spread", "kernel", "obs", "factor"),
    "hyperparameter": ("a", "b", "p"),
    "rows": ("plain", "plain", "mask", "known labels", "explicit labels"),
    "prior": ("plain", "mask a", "scale a", "condition a", "mask measure", "scale measure")
    + ("condition weights", "condition atoms", "no rows"),
}
BASES = {
    "family": ("normal", "poisson"),
    "distributions": ("distribution", "dict"),
    "function": ("function",),
}
ATOM_SITES = {
    "normal": "raw_loc",
    "poisson": "raw_rate",
    "distribution": "atoms",
    "dict": "loc",
    "function": "raw_z",
}


def deal(deck, position, hand=""):
    """The card at a position of an endless run of shuffles. Each hand has its own run."""
    shuffle, place = divmod(position, len(DECKS[deck]))
    rng = np.random.default_rng([zlib.crc32((deck + hand).encode()), shuffle])
    return DECKS[deck][rng.permutation(len(DECKS[deck]))[place]]


@dataclass
class Part:
    """A measure, and the mixture ``y<name>`` that draws from it."""

    name: str
    process: str
    base: str  #: a card, or the name of the parent measure
    size: int
    rows: int
    groups: int = 0
    #: By slot, the hyperparameters and the (measure, read) pairs that enter it.
    inputs: dict = field(default_factory=dict)
    handlers: set = field(default_factory=set)

    @property
    def is_child(self):
        return self.base not in ATOM_SITES


def compose(seed):
    """The parts of a model, parents and measures that are read coming first."""
    rng, reader, third = np.random.default_rng(seed), deal("reader", seed), deal("third", seed)

    def part(name, base=None, size=None, groups=0):
        process = "Dirichlet" if size else deal("process", seed, name)
        size, rows = size or int(rng.integers(2, 4)), int(rng.integers(3, 5))
        return Part(name, process, base or deal("base", seed, name), size, rows, groups)

    def pick(options):
        return options[rng.integers(len(options))]

    parts, reads = [part("G")], reader not in ("nowhere", "no H", "G alone")
    sparing, prior = seed // len(DECKS["reader"]) % 2 == 0, deal("prior", seed)
    isolated = reads and sparing
    third = {"G alone": "none", "no H": third.replace("none", "child")}.get(reader, third)
    if third == "root":
        parts.append(part("F"))
    elif third != "none":
        if reader == "no H" and rng.random() < 0.5:
            parts.append(part("B", "G", parts[0].size))
        parts.append(part("C", parts[-1].name, parts[0].size, groups=2 * (third == "groups")))
    if reads or reader == "nowhere":
        source, H = (pick(parts).name, deal("read", seed)), part("H")
        if isolated and source[1] == "atoms":
            for root in (p for p in parts if not p.is_child):
                root.base = pick(BASES["family"])
        if reader in BASES:
            H.base, H.inputs = pick(BASES[reader]), {pick(["location", "spread"]): [source]}
        elif reads:
            H.inputs = {pick(reader.split(" or ")): [source]}
        parts.append(H)
    roots = [p for p in parts if not p.is_child]
    for position in 2 * seed, 2 * seed + 1:
        slot = deal("slot", position)
        target = pick(roots if slot in ("discount", "location", "spread") else parts)
        if isolated and slot in ("kernel", "obs"):
            target = parts[-1]
        name = deal("hyperparameter", position)
        if name == "a" and prior.endswith(" a") and sparing:
            name = "b"
        target.inputs.setdefault(slot, []).append(name)
        if slot == "discount":
            target.process = "Pitman-Yor"
    if prior == "no rows" and len(parts) > 1:
        parts[0].rows = 0
    observed = [p for p in parts if p.rows]
    pick(observed).handlers.add(deal("rows", seed))
    if reader == "nowhere" or (not isolated and rng.random() < 0.2):
        pick(observed).handlers.add("scale")
    target = parts[-1] if isolated else pick(roots if prior == "condition atoms" else parts)
    target.handlers.add(prior)
    if prior.endswith(" a") or rng.random() < 0.3:
        target.inputs.setdefault("concentration", []).append("a")
    return parts


def location(atom):
    """One number for each atom, whatever its base."""
    return atom.get("loc", atom.get("rate")) if isinstance(atom, dict) else atom


def read(measure, how):
    if how == "integrate":
        return measure.integrate(location).mean()
    return measure.weights[..., 0].mean() if how == "weights" else location(measure.atoms)[-1]


def make_base(kind, centre, spread):
    def function():
        """The centre enters the atom, and not the density of any of its sites."""
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        scale = numpyro.sample("s", dist.LogNormal(0.2 * z, 0.5))
        return {"loc": centre + spread * z, "scale": scale}

    if kind == "normal":
        return bnp.families.Normal(centre, 0.5, 2.0, spread)
    if kind == "poisson":
        return bnp.families.Poisson(2.0 * spread, jnp.exp(-centre))
    if kind == "distribution":
        return dist.Normal(centre, spread)
    if kind == "dict":
        return {"loc": dist.Normal(centre, 1.5), "scale": dist.LogNormal(0.0, spread)}
    return function


def make_kernel(kind, shift):
    if kind == "poisson":
        return lambda atom: dist.Poisson(atom["rate"] * jnp.exp(shift))
    if kind == "distribution":
        return lambda atom: dist.StudentT(4.0, atom + shift, 0.8)
    return lambda atom: dist.Normal(atom["loc"] + shift, atom["scale"])


class RandomModel:
    """A NumPyro model that holds its own data.

    Called with a dict of ``notes``, it also writes out by hand what the checks need to know.
    """

    def __init__(self, seed, parts=None):
        self.seed, self.parts = seed, {part.name: part for part in parts or compose(seed)}

    def __repr__(self):
        return "\n".join([f"Model {self.seed}:", *map(str, self.parts.values())])

    def root(self, name):
        part = self.parts[name]
        return self.root(part.base) if part.is_child else part

    def __call__(self, notes=None):
        values = self._hyperparameters()
        for part in self.parts.values():

            def slot(name, part=part):
                sources = part.inputs.get(name, [])
                terms = [values[s] if s in values else read(values[s[0]], s[1]) for s in sources]
                return 0.4 * sum(terms)

            values[part.name] = measure = self._measure(part, slot, values, notes)
            if part.rows:
                self._observe(part, slot, measure, notes)
            if "factor" in part.inputs:
                numpyro.factor(f"penalty{part.name}", -((slot("factor") - 1.0) ** 2))

    def _hyperparameters(self):
        parts, values = self.parts.values(), {}
        used = {source for part in parts for slot in part.inputs.values() for source in slot}
        cards = {card for part in parts for card in part.handlers}
        if "p" in used:
            values["p"] = numpyro.param("p", 0.7, constraint=dist.constraints.positive)
        if "b" in used:
            values["b"] = numpyro.sample("b", dist.Normal(0.0, 1.0))
        if "a" in used:
            with self._handlers(cards, " a", {"a": 1.3}):
                values["a"] = numpyro.sample("a", dist.Gamma(3.0, 2.0 + values.get("b", 0.0) ** 2))
        return values

    @staticmethod
    def _handlers(cards, suffix, data, mask=False):
        stack = ExitStack()
        if "mask" + suffix in cards:
            stack.enter_context(handlers.mask(mask=mask))
        if "scale" + suffix in cards:
            stack.enter_context(handlers.scale(scale=0.6))
        if "condition" + suffix in cards:
            stack.enter_context(handlers.condition(data=data))
        return stack

    def _measure(self, part, slot, values, notes):
        name, concentration = part.name, 1.2 * jnp.exp(slot("concentration"))
        if part.is_child:
            base = values[part.base]
            weights = {f"{name}_raw_weights": (part.groups,) * bool(part.groups) + (2, part.size)}
            if notes is not None:
                notes["dirichlet", name] = concentration * base.weights
        else:
            base = make_base(part.base, slot("location"), 0.9 * jnp.exp(slot("spread")))
            weights = {f"{name}_sticks": (part.size - 1,)}
        if part.process == "Dirichlet":
            process = bnp.DirichletProcess(concentration, base)
        else:
            discount = jax.nn.sigmoid(slot("discount") - 1.0)
            process = bnp.PitmanYorProcess(concentration, discount, base)
        shapes = weights if "condition weights" in part.handlers else {}
        if "condition atoms" in part.handlers:
            shapes = {f"{name}_{ATOM_SITES[part.base]}": (part.size,)}
        rng = np.random.default_rng([self.seed, ord(name)])
        with self._handlers(part.handlers, " measure", {}) as stack:
            if shapes:
                data = {site: rng.normal(size=shape) for site, shape in shapes.items()}
                stack.enter_context(handlers.condition(data=data))
            if part.groups:
                stack.enter_context(numpyro.plate(f"groups{name}", part.groups))
            return bnp.measure(name, process, part.size)

    def layout(self, part):
        """For each row: its group, whether it counts, and its label if known or else -1."""
        row = np.arange(part.rows)
        group = np.where(row == 0, max(part.groups - 1, 0), 0)
        active = (row != 1) | ("mask" not in part.handlers)
        return group, active, np.where((row == 2) & ("known labels" in part.handlers), 0, -1)

    def _observe(self, part, slot, measure, notes):
        site, kind = f"y{part.name}", self.root(part.name).base
        rng, (group, active, known) = np.random.default_rng([self.seed, 1]), self.layout(part)
        if kind == "poisson":  # counts cannot be shifted, so they take that input in the kernel
            y, shift = rng.poisson(2.0, part.rows), slot("kernel") + slot("obs")
            own = not part.inputs.keys() & {"kernel", "obs"}
        else:
            y = rng.normal(0.0, 1.5, part.rows) - slot("obs") * rng.normal(size=part.rows)
            shift, own = slot("kernel"), kind == "normal" and "kernel" not in part.inputs
        kernel, measure = make_kernel(kind, shift), (measure[group] if part.groups else measure)
        with ExitStack() as stack:
            if "known labels" in part.handlers:
                stack.enter_context(handlers.condition(data={f"{site}_labels": known}))
            if part.handlers & {"known labels", "explicit labels"}:
                stack.enter_context(bnp.handlers.instantiate(sites=site))
            with numpyro.plate(f"rows{part.name}", part.rows):
                with self._handlers(part.handlers, "", {}, mask=active):
                    numpyro.sample(site, bnp.Mixture(measure, None if own else kernel), obs=y)
        if notes is not None:
            table = measure.log_weights + kernel(measure.atoms).log_prob(y[:, None])
            allowed = (known[:, None] < 0) | (known[:, None] == np.arange(part.size))
            notes["labels", site] = jax.nn.log_softmax(jnp.where(allowed, table, -jnp.inf))


def score(model, point):
    """By NumPyro alone: the model at unconstrained values, or zeros, with its labels summed out."""
    out, notes = {"values": {}, "jacobians": {}}, {}

    def value(site):
        name, kind = site["name"], site["type"]
        if kind != "param" and (kind != "sample" or site["is_observed"]):
            return None
        if name.endswith("_labels"):
            return np.full(site["fn"].shape(), -1)
        if kind == "param":
            link = biject_to(site["kwargs"].get("constraint", constraints.real))
            out["values"][name] = link(point.get(name, 0.0))
        else:
            link, x = biject_to(site["fn"].support), point.get(name, np.zeros(site["fn"].shape()))
            out["values"][name] = link(x)
            out["jacobians"][name] = link.log_abs_det_jacobian(x, link(x)).sum()
        return out["values"][name]

    log_p, trace = log_density(handlers.substitute(model, substitute_fn=value), (notes,), {}, {})
    priors = {n: trace[n]["fn"].log_prob(trace[n]["value"]).sum() for n in out["jacobians"]}
    entries = {}  # for each entry of a vector, the log prior of its unconstrained value
    for name in priors:
        if isinstance(fn := trace[name]["fn"], dist.Independent):
            link, x = dist.biject_to(fn.base_dist.support), trace[name]["value"]
            entries[name] = fn.base_dist.log_prob(x) + link.log_abs_det_jacobian(link.inv(x), x)
    return out | {"log p": log_p, "priors": priors, "entry priors": entries, "notes": notes}


def compiled(fn):
    """Each program runs for milliseconds, so optimising it would be wasted."""
    fn = jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})
    return lambda *args: jax.tree.map(np.asarray, fn(*args))


class Reference:
    """A model's own density, and random points at which to compare it."""

    def __init__(self, model):
        self.model, self.score = model, compiled(functools.partial(score, model))
        self.sites = jax.eval_shape(lambda: score(self.model, {}))["values"]

    def point(self, rng, old=None, sites=None):
        """A random point, or ``old`` with these sites drawn again."""
        names = [name for name in self.sites if old is None or name in sites]
        return (old or {}) | {n: np.array(rng.normal(0, 0.6, self.sites[n].shape)) for n in names}

    def log_joint(self, point, r, closed):
        """E_r[log p], as a density of u unconstrained. Rows with no entry in r stay summed out."""
        scored = self.score(point)
        total = scored["log p"] + sum(j for n, j in scored["jacobians"].items() if n not in closed)
        for site, probs in r.items():
            total += (probs * np.where(probs > 0, scored["notes"]["labels", site], 0)).sum()
        return total

    def indicators(self, site, labels):
        part = self.model.parts[site[1:]]
        return np.eye(part.size)[labels] * self.model.layout(part)[1][:, None]

    def log_tables(self, point, r, tables):
        """Up to a constant, n draws at a Dirichlet parameter a sit at m tables with probability
        a ** m * Gamma(a) / Gamma(a + n). A child's tables are draws from its parent."""
        notes, total, parts = self.score(point)["notes"], 0.0, self.model.parts
        for name, m in tables.items():
            a, n = notes["dirichlet", name], np.zeros(m.shape).reshape(-1, m.shape[-1])
            if f"y{name}" in r:
                np.add.at(n, self.model.layout(parts[name])[0], r[f"y{name}"])
            n += sum(np.atleast_2d(t).sum(0) for c, t in tables.items() if parts[c].base == name)
            total += (m * np.log(a) + gammaln(a) - gammaln(a + n)).sum()
        return total
