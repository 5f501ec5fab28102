"""The latent site of a gamma process over regions."""

from typing import Annotated, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.distributions.transforms import Transform

from numpyro_bnp.core.ordered import OrderedFields
from numpyro_bnp.core.protocols.child import LOG_FLOOR, GammaPairs
from numpyro_bnp.core.shapes import UnknownShapes
from numpyro_bnp.models.spatial import masses as ops
from numpyro_bnp.ops.draws import log_gamma, open_uniform
from numpyro_bnp.ops.keys import sampler_key, split_key
from numpyro_bnp.ops.special import LOG_2PI, log_ndtr, ndtri_exp, safe_log
from numpyro_bnp.types import Key, PerAtom, Shape

#: What the data say of the atoms: the count of each, the log probabilities of its region, and each
#: region's log rate.
AtomEvidence: TypeAlias = tuple[
    PerAtom, Annotated[Array, "atoms regions"], Annotated[Array, "regions"]
]


def regions_in_turn(num_regions: int, size: int) -> np.ndarray:
    """The region of each atom when regions are not inferred: 0, 1, ..., and then 0 again."""
    return np.arange(size, dtype=np.int32) % num_regions


class _RegionLayout(NamedTuple):
    name: str  #: of the measure, for errors
    num_regions: int
    num_atoms: int


class _HasLayout:
    """A constraint or a transform that depends only on a layout, which is static."""

    def __init__(self, layout: _RegionLayout) -> None:
        self.layout = layout

    def tree_flatten(self) -> tuple:
        return (), ((), {"layout": self.layout})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and cast(_HasLayout, other).layout == self.layout

    def eq(self, other: object, static: bool = False) -> bool:
        return self == other

    def __hash__(self) -> int:
        return hash(self.layout)


class _Support(_HasLayout, constraints.Constraint):
    """The support of :class:`RegionSticks`. Its bijection is :func:`fix_regions`."""

    event_dim = 1

    def __call__(self, x: Array) -> Array:
        return jnp.isfinite(x).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)


class _FixRegions(_HasLayout, Transform):
    """Append :func:`regions_in_turn` to the real coordinates, as gradients cannot move regions."""

    domain = constraints.real_vector

    @property
    def codomain(self) -> _Support:
        return _Support(self.layout)

    def __call__(self, x: Array) -> Array:
        regions = regions_in_turn(self.layout.num_regions, self.layout.num_atoms)
        return jnp.concatenate([x, jnp.broadcast_to(regions, x.shape[:-1] + regions.shape)], -1)

    def _inverse(self, y: Array) -> Array:
        return y[..., : -self.layout.num_atoms]

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return jnp.zeros(x.shape[:-1])

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + self.layout.num_atoms)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - self.layout.num_atoms)


@biject_to.register(_Support)
def fix_regions(support: _Support) -> _FixRegions:
    name, num_regions, size = support.layout
    if size < num_regions:
        raise ValueError(
            f"Measure {name!r} has {num_regions} regions, and a gradient-based update gives each "
            f"its own atoms, but truncation={size}. Raise it to several times {num_regions}. For "
            "a spatial process, AutoGibbs and NaturalSVI pool the atoms instead, if no other site "
            "reads the weights or atoms and no labels are observed."
        )
    return _FixRegions(support.layout)


class RegionSticks(UnknownShapes, OrderedFields, Distribution):
    """Each region's mass is ``Gamma(masses)``, and its atoms break ``Beta(1, masses)`` sticks.

    A value is one vector: the regions' :class:`GammaPairs`, a standard normal for each atom, and
    then each atom's region. An atom's stick leaves the fraction ``Phi(normal) ** (1 / masses)``.

    The atoms' regions only say how the truncation shares its atoms out, so they add nothing to the
    density. Draws from this class have :func:`regions_in_turn`.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    pytree_data_fields: tuple[str, ...] = ("masses",)
    pytree_aux_fields = ("layout",)

    def __init__(self, name: str, masses: Annotated[Array, "regions"], size: int) -> None:
        self.masses, self.layout = masses, _RegionLayout(name, len(masses), size)
        super().__init__((), (2 * (len(masses) + size),), validate_args=False)

    @property
    def support(self) -> _Support:
        return _Support(self.layout)

    @property
    def _pairs(self) -> GammaPairs:
        return GammaPairs(jnp.maximum(safe_log(self.masses), LOG_FLOOR))

    def _parts(self, value: Array) -> tuple[Array, Array, Array]:
        _, num_regions, size = self.layout
        pairs, normals, regions = jnp.split(value, [2 * num_regions, 2 * num_regions + size], -1)
        return pairs.reshape(*value.shape[:-1], 2, -1), normals, regions.astype(jnp.int32)

    @jax.jit
    def decode(self, value: Array) -> tuple[Annotated[Array, "regions"], PerAtom, PerAtom]:
        """The log masses of the regions and of the atoms, and the atoms' regions."""
        (pairs, normals, regions), law = self._parts(value), self._pairs
        log_left = log_ndtr(normals) * jnp.exp(-law.log_concentration[regions])
        totals = law.logits(pairs)
        return totals, totals[regions] + ops.log_shares(regions, log_left), regions

    def _draw(self, key: Key) -> Array:
        pair_key, key = split_key(key)
        pairs = self._pairs.sample(pair_key).ravel()
        normals = random.normal(sampler_key(key), (self.layout.num_atoms,))
        return fix_regions(self.support)(jnp.concatenate([pairs, normals]))

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        draw = jax.jit(type(self)._draw)
        if not sample_shape:
            return draw(self, key)
        keys = split_key(key, int(np.prod(sample_shape)))
        return jax.vmap(draw, (None, 0))(self, keys).reshape(self.shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        pairs, normals, _ = self._parts(jnp.asarray(value))
        return self._pairs.log_prob(pairs) - (jnp.square(normals) + LOG_2PI).sum(-1) / 2


@jax.custom_jvp
def _no_gradient(x: Array) -> Array:
    return x


@_no_gradient.defjvp
def _refuse_gradient(primals: tuple, tangents: tuple) -> tuple:
    raise ValueError(
        "The guide of a spatial process draws discrete regions, so it has no gradient. Use "
        "fit.elbo as the loss, or one of NumPyro's autoguides."
    )


class UnorderedSticks(RegionSticks):
    """The same law, but a draw gives the empty atoms to the regions where they matter most.

    A draw first gives each occupied atom a gamma mass, and each region a gamma mass that no atom
    holds. Those are the conjugate conditionals given ``u``. ``masses.spend`` then breaks the empty
    atoms' sticks off the latter.

    :param evidence: ``None`` for the prior. Otherwise draws are from the posterior, although the
        density stays the prior's. A count below 1 is taken as the probability of one row.

    The conditionals are those of James, Lijoi and Prünster (2009), applied to each region. The
    placing of the empty atoms is this package's own.
    """

    pytree_data_fields = ("membership", "evidence")

    def __init__(
        self,
        name: str,
        masses: Annotated[Array, "regions"],
        size: int,
        membership: Annotated[Array, "indices regions"],
        evidence: AtomEvidence | None,
    ) -> None:
        self.membership, self.evidence = membership, evidence
        super().__init__(name, masses, size)

    def _draw(self, key: Key) -> Array:
        (_, num_regions, size), law = self.layout, self._pairs
        gamma_key, region_key, pair_key, key = split_key(key, 4)
        sizes, logits, log_rates = self.evidence or (jnp.zeros(size), None, jnp.zeros(num_regions))
        chance, sticks = open_uniform(key, (2, size))
        occupied, concentrations = chance < sizes, jnp.exp(law.log_concentration)
        if logits is None:  # no atom is occupied, so ``spend`` gives them all their regions
            regions = jnp.zeros(size, int)
        else:
            regions = random.categorical(sampler_key(region_key), logits)
        gammas = log_gamma(gamma_key, jnp.concatenate([jnp.maximum(sizes, 1.0), concentrations]))
        log_masses, rest = gammas[:size] - log_rates[regions], gammas[size:] - log_rates
        in_region = occupied & (regions == jnp.arange(num_regions)[:, None])
        totals = jnp.logaddexp(ops.log_sums(in_region, log_masses), rest)
        # Importance turns a region's mass into the largest share that it forms of any index's mass.
        by_index = ops.log_sums(self.membership, totals)[:, None]
        usable = self.membership & (self.masses > 0)
        importance = jnp.where(usable, -by_index, -jnp.inf).max(0)
        atoms = occupied, regions, log_masses
        regions, log_masses, rest = ops.spend(
            sticks, self.membership, law.log_concentration, rest, importance, atoms
        )
        normals = ndtri_exp(concentrations[regions] * ops.log_left(regions, log_masses, rest))
        return jnp.concatenate([law.lift(pair_key, totals).ravel(), normals, regions])

    def log_prob(self, value: Array) -> Array:
        return super().log_prob(value if self.evidence is None else _no_gradient(value))
