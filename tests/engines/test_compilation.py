"""Users wait for the compiler, so the programs must not grow in number or in size."""

import jax
import numpyro.distributions as dist
import pytest
from helpers import GALAXIES, KEY, compilations, fit, mixture_model, vi

import numpyro_bnp as bnp
from numpyro_bnp.runtime import compiled, disk_cache

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.ConvergenceWarning")
model = mixture_model(bnp.families.Normal(20.0, 0.01, 2.0, 1.0), 40)


def by_fit():
    bnp.fit(KEY, model, GALAXIES, max_seconds=1e-3, progress_bar=False)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="The bounds are those of jax 0.12.")
@pytest.mark.parametrize(
    ("run", "most_programs", "most_kernels"),
    [(by_fit, 6, 680), (lambda: vi(model, GALAXIES, steps=10), 11, 355)],
    ids=["fit", "NaturalSVI"],
)
def test_a_first_fit_stays_small(run, most_programs, most_kernels, monkeypatch):
    """The bounds are about a tenth above what jax 0.12 makes."""
    monkeypatch.setattr(compiled, "_programs", programs := compiled._Recent())
    monkeypatch.setenv(disk_cache.VARIABLE, "off")
    jax.clear_caches()
    with compilations() as names:
        run()
    text = "".join(program.as_text() for program in programs.values())
    assert len(names) <= most_programs and 0 < text.count(" fusion(") <= most_kernels


def test_a_chain_that_continues_compiles_no_second_start():
    def small():
        bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal()), 2)

    mcmc = fit(bnp.AutoGibbs(small, verbose=False), warmup=2, draws=2)
    programs = set(compiled._programs)
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(mcmc.last_state.rng_key)
    assert mcmc.last_state.i == 6 and set(compiled._programs) == programs
