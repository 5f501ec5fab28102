"""Running a model at given values of its latent sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.primitives import Messenger

from numpyro_bnp import checks
from numpyro_bnp.distributions.likelihood import Likelihood, unwrap
from numpyro_bnp.distributions.mixture import Labels
from numpyro_bnp.measures import Measure, NestedMeasure
from numpyro_bnp.shards import local_rows

Values = dict[str, Array]
Site = dict[str, Any]


@dataclass
class Run:
    """The messages of one run of a model, by name."""

    sites: dict[str, Site] = field(default_factory=dict)
    latents: Values = field(default_factory=dict)
    deterministics: dict[str, Site] = field(default_factory=dict)
    params: dict[str, Site] = field(default_factory=dict)
    plates: dict[str, Site] = field(default_factory=dict)
    messages: dict[str, Site] = field(default_factory=dict)  #: those of the measures
    log_jacobians: Values = field(default_factory=dict)

    @property
    def records(self) -> Values:
        return {name: site["value"] for name, site in self.deterministics.items()}

    @property
    def observed(self) -> Values:
        """The observations, without factors."""
        sites = (s for n, s in self.sites.items() if n not in self.latents)
        return {s["name"]: s["value"] for s in sites if not s["infer"].get("is_auxiliary")}

    def fn(self, name: str) -> Any:
        """A site's distribution, without its plates and masks."""
        return unwrap(self.sites[name]["fn"])[0]

    def sites_of(self, kind: Any) -> list[str]:
        """The sites whose distribution is of this class."""
        return [name for name in self.sites if isinstance(self.fn(name), kind)]

    def measure(self, name: str) -> Measure:
        return self.messages[name]["value"]

    @property
    def inner_measures(self) -> set[str]:
        """The measures that are the atoms of others."""
        measures = map(self.measure, self.messages)
        return {measure.inner.name for measure in measures if isinstance(measure, NestedMeasure)}

    def process(self, name: str) -> Any:
        """The law of a measure's weights: a ``Process`` with no base, or a ``Child``."""
        process = self.messages[name]["process"]
        return process.replace(base=None) if self.measure(name).parent is None else process.child()

    def term(self, name: str) -> Any:
        """The likelihood at a site, bound to the site's value."""
        likelihood, mask = unwrap(self.sites[name]["fn"])
        if f"{name}_labels" in self.latents and likelihood.labels is not None:
            likelihood = likelihood.given(None)
        return likelihood.bind(self.sites[name]["value"], mask, f"Site {name!r}")

    def log_prob(self, name: str) -> Array:
        """A site's scaled log densities, ``-inf`` outside its support."""
        site = self.sites[name]
        log_prob = site["fn"].log_prob(site["value"])
        base, mask = unwrap(site["fn"])
        if name in self.latents and mask is None and not isinstance(base, Labels):
            log_prob = jnp.where(jnp.all(base.support(site["value"])), log_prob, -jnp.inf)
        return log_prob if site["scale"] is None else site["scale"] * log_prob

    def unconstrained(self, name: str) -> Array:
        return biject_to(self.sites[name]["fn"].support).inv(self.latents[name])


class _Driver(Messenger):
    def __init__(self, run: Run, choose: Callable, params: Mapping, evidence: Mapping, edit: Any):  # noqa: ANN204
        self.run, self.choose, self.params = run, choose, params
        self.evidence, self.edit = evidence, edit
        super().__init__()

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            # Sites inside scan and cond reach handlers only afterwards, already sampled.
            msg["kwargs"]["substitute_stack"].append(("substitute", self._inside_control_flow))
        elif msg["type"] == "measure" and msg["name"] in self.evidence:
            msg["weights"].evidence, msg["atoms"].evidence = self.evidence[msg["name"]]
        elif msg["type"] == "param" and msg["name"] in self.params:
            msg["value"] = self.params[msg["name"]]
        elif msg["type"] == "sample" and msg["value"] is not None:
            fn = unwrap(msg["fn"])[0]
            if isinstance(fn, Likelihood):
                msg["value"] = fn.convert(f"Site {msg['name']!r}", msg["value"])
            else:
                msg["value"] = checks.as_array(msg["value"])
            if msg.get("_control_flow_done") and not msg["is_observed"]:
                raise ValueError(
                    f"Site {msg['name']!r} is a latent inside scan or cond, which this engine "
                    "cannot update. Sample its noise outside, in a plate, or use NUTS."
                )
        elif msg["type"] == "sample":
            msg["value"] = self.run.latents[msg["name"]] = self.choose(msg)

    def _inside_control_flow(self, msg: Site) -> Any:
        return self.params.get(msg["name"]) if msg["type"] == "param" else None

    def postprocess_message(self, msg: Site) -> None:
        run = self.run
        if msg["type"] == "measure":
            msg["value"] = self.edit(msg["value"])
            run.messages[msg["value"].name] = msg
        elif msg["type"] in ("sample", "deterministic"):
            if msg["name"] in run.sites or msg["name"] in run.deterministics:
                raise ValueError(f"The model has two sites named {msg['name']!r}. Rename one.")
            (run.sites if msg["type"] == "sample" else run.deterministics)[msg["name"]] = msg
        elif msg["type"] in ("param", "plate"):
            (run.params if msg["type"] == "param" else run.plates)[msg["name"]] = msg


@dataclass(frozen=True)
class Program:
    """A model together with its arguments."""

    model: Callable
    args: tuple = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def run(
        self,
        values: Mapping[str, Array] = {},
        unconstrained: Mapping[str, Array] = {},
        *,
        draw: Callable[[Site], Array] | None = None,
        params: Mapping[str, Any] = {},
        key: Any = 0,
        evidence: Mapping[str, tuple[Any, Any]] = {},
        edit: Callable[[Measure], Measure] = lambda measure: measure,
    ) -> Run:
        """Run the model. A latent site takes its entry in ``unconstrained``, else in ``values``.

        Labels with no entry stay summed out, and any other site gets ``draw(site)``.

        :param key: for params that initialise themselves at random.
        :param evidence: by measure, the counts and statistics that make its sites' laws posteriors.
        :param edit: replaces each measure before the model sees it.
        """
        run = Run()

        def choose(site: Site) -> Array:
            name = site["name"]
            if site["kwargs"]["sample_shape"]:
                site["fn"] = site["fn"].expand_by(site["kwargs"]["sample_shape"])
            if name in unconstrained:
                transform = biject_to(site["fn"].support)
                value = transform(unconstrained[name])
                run.log_jacobians[name] = transform.log_abs_det_jacobian(unconstrained[name], value)
                return value
            if name in values:
                return values[name]
            if isinstance(unwrap(site["fn"])[0], Labels):
                return np.full(site["fn"].shape(), -1, np.int32)  # type: ignore[return-value]
            if draw is None:
                raise ValueError(
                    f"The draws lack the latent site {name!r}. Pass everything that the engine "
                    "returned, and the arguments that make the model observe its data."
                )
            return draw(site)

        kwargs = {name: local_rows(value) for name, value in self.kwargs.items()}
        with handlers.seed(rng_seed=key), _Driver(run, choose, params, evidence, edit):
            self.model(*map(local_rows, self.args), **kwargs)
        return run


class Keys:
    """A stream of keys, for use within one trace. One split for many keeps the program small."""

    def __init__(self, key: Array) -> None:
        self.key, self.block, self.count = key, key, 0

    def __call__(self) -> Array:
        position = self.count % 15
        if position == 0:
            self.block = random.split(self.key, 16)
            self.key = self.block[-1]
        self.count += 1
        return self.block[position]


def placeholder(site: Site) -> Array:
    """A value of the right shape and type, for tracing."""
    support = site["fn"].support
    return jnp.zeros(site["fn"].shape(), int if support.is_discrete else float)
