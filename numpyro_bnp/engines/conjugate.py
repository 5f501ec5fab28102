"""Drawing weights and atoms in closed form.

An engine hands each measure its "evidence": the counts and sufficient statistics of its rows. That
turns the priors of the measure's latent sites into their posteriors, so running the model then
draws from those.
"""

from collections.abc import Callable, Collection, Mapping

from jax import Array

from numpyro_bnp.core.sampling import draw_from
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.types import Arrays, Key, Message, PyTree

#: By measure, the counts behind its weights and the statistics behind its atoms. Either may be
#: ``None``. The counts of an augmented process are paired with its auxiliary variables, and a
#: child's may be paired with its tables.
Evidence = dict[str, tuple[PyTree, PyTree]]


def draw_site(key: Key, site: Message, structure: Structure) -> Array:
    """Draw a site. Each device draws its own local sites, and the same value of any other."""
    key = devices.own(key) if site["name"] in structure.local_sites else key
    return draw_from(key, site["fn"])


def redraw(
    keys: Keys,
    program: Program,
    structure: Structure,
    values: Arrays,
    sites: Collection[str],
    evidence: Evidence,
    filters: Mapping[str, Callable[[Message, Array], Array]] = {},
) -> Run:
    """Run the model with fresh draws of these sites: from their priors, if there is no evidence.

    :param filters: by site, a function from the site and its draw to its new value.
    """

    def draw(site: Message) -> Array:
        fresh = draw_site(keys(), site, structure)
        return filters[site["name"]](site, fresh) if site["name"] in filters else fresh

    kept = {name: value for name, value in values.items() if name not in sites}
    return program.run(kept, draw=draw, evidence=evidence)
