"""The variational distribution q as a NumPyro guide, and its ELBO for NumPyro's ``SVI``."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpyro
from jax import Array, lax
from numpyro.distributions import Delta, constraints
from numpyro.infer.elbo import ELBO

from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summary
from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.engines.tracing.analysis import analyse
from numpyro_bnp.engines.variational.draws import draw_sites
from numpyro_bnp.engines.variational.objective import Objective
from numpyro_bnp.engines.variational.state import Layout, Learned, Normals, State
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Arrays, Key, PyTree


def _leaf_name(measure: str, path: tuple) -> str:
    return f"{measure}_auto_{jax.tree_util.keystr(path, simple=True, separator='_')}"


def _normal_params(normals: Normals) -> Arrays:
    return {
        f"{site}_auto_{field}": x
        for field, part in normals._asdict().items()
        for site, x in part.items()
    }


def natural_params(summaries: dict[str, Summary], concentrations: Normals) -> Arrays:
    """The parameters that take closed-form steps, under their names in the guide."""
    leaves = {m: jax.tree_util.tree_leaves_with_path(summary) for m, summary in summaries.items()}
    return {_leaf_name(m, path): x for m in leaves for path, x in leaves[m]} | _normal_params(
        concentrations
    )


def to_params(layout: Layout, state: State) -> dict[str, PyTree]:
    natural = natural_params(state.summaries, state.concentrations)
    others = _normal_params(state.learned.normals) | layout.constrain(state.learned.params)
    return natural | others | {f"{site}_auto_loc": x for site, x in state.learned.bases.items()}


def from_params(layout: Layout, like: State, params: dict[str, PyTree]) -> State:
    """The inverse of :func:`to_params`.

    An ordinary optimiser may take counts or statistics below zero. Those that are known never to be
    negative are replaced by their absolute values.
    """

    def normals(old: Normals) -> Normals:
        return Normals(
            *({site: params[f"{site}_auto_{field}"] for site in old.loc} for field in old._fields)
        )

    def summary(name: str) -> Summary:
        def read(path: tuple, _: Array) -> Array:
            x, field = params[_leaf_name(name, path)], jax.tree_util.keystr(path[-1:], simple=True)
            node = layout.structure.nodes[name]
            of_family = node.levels and path[0] != jax.tree_util.GetAttrKey("counts")
            signed = node.signed_statistics is None or field in node.signed_statistics
            return x if of_family and signed else jnp.abs(x)

        return jax.tree_util.tree_map_with_path(read, like.summaries[name])

    bases = {site: params[f"{site}_auto_loc"] for site in like.learned.bases}
    learned = Learned(normals(like.learned.normals), layout.unconstrain(params), bases)
    return State(
        {name: summary(name) for name in like.summaries},
        normals(like.concentrations),
        learned,
        like.optimizer,
    )


class Guide:
    """A NumPyro guide. Its params start at the fit's values.

    :param raised: the measures whose truncations the fit raised.
    """

    def __init__(self, model: Model, layout: Layout, state: State, raised: Collection[str]) -> None:
        self.model, self.layout, self.state, self.raised = model, layout, state, raised

    def __call__(self, *args: object, **kwargs: object) -> Arrays:
        params = {}
        for name, value in to_params(self.layout, self.state).items():
            constraint = self.layout.constraints.get(name, constraints.real)
            params[name] = numpyro.param(name, value, constraint=constraint)
        state, key = from_params(self.layout, self.state, params), numpyro.prng_key()
        objective = Objective(self.layout, Program(self.model, args, kwargs))
        with compat.blocked():
            run, log_densities = draw_sites(objective, state, key)
        # Predictive passes these on to the model, which reads its open truncations from them.
        for site in map(run.weights_site, self.raised):
            numpyro.deterministic(site["name"], site["value"])
        return {
            name: numpyro.sample(
                name, Delta(value, log_densities[name], jnp.ndim(value), validate_args=False)
            )
            for name, value in run.latents.items()
            if name in log_densities
        }


def _require_same_form(fitted: Structure, given: Structure) -> None:
    """The loss knows the closed forms of the fit's model, which another model need not have."""
    for part in "terms", "nodes", "parents":
        ours, theirs = getattr(fitted, part), getattr(given, part)
        if differing := [n for n in ours | theirs if ours.get(n) != theirs.get(n)]:
            name = differing[0]
            raise ValueError(
                f"fit.elbo is the loss of the model that was fitted, but this model differs at "
                f"{name if isinstance(name, str) else name[1]!r}, perhaps by a scale or another "
                "handler. Get the guide and the loss from NaturalSVI(this_model).run(key, 0, ...)."
            )


class NaturalELBO(ELBO):
    """The full-batch loss of ``NaturalSVI``.

    For the parameters that have closed forms, its gradient is their value less their update, so
    that SGD at rate 1 is coordinate ascent.
    """

    def __init__(self, layout: Layout, state: State) -> None:
        self.layout, self.state = layout, state
        super().__init__()

    def loss_with_mutable_state(
        self,
        rng_key: Key,
        param_map: dict[str, PyTree],
        model: Model,
        guide: Model,
        *args: object,
        **kwargs: object,
    ) -> dict[str, Array | None]:
        program = Program(model, args, kwargs)
        _require_same_form(self.layout.structure, analyse(program))
        state = from_params(self.layout, self.state, param_map)
        elbo, found = Objective(self.layout, program).targets(rng_key, state)
        loss = -elbo
        for name, target in natural_params(found.summaries, found.concentrations).items():
            value = param_map[name]
            # This is zero, but has the gradient ``value - target``.
            loss += (lax.stop_gradient(value - target) * (value - lax.stop_gradient(value))).sum()
        return {"loss": loss, "mutable_state": None}
