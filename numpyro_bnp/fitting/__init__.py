"""One call from a model to an answer, with a verdict on it: ``fit`` and ``NaturalSVI``.

``gibbs.py`` and ``variational.py`` have those two, and ``result.py`` and ``variational_result.py``
what they return. ``base.py`` has the answers that both results offer, which ``methods.py``
makes from the functions, and ``summary.py`` has their table. ``inference_data.py`` and
``topics.py`` also take NumPyro's ``MCMC``, which ``mcmc.py`` reads.

The loop of ``fit`` is in ``run.py``. It asks ``stopping.py`` how long to go on, ``reservoir.py``
which draws to keep, and ``diagnosis.py`` whether they agree. ``checkpoints.py`` saves it as it
goes, in the format of ``storage.py``. That of a variational fit is in ``variational_storage.py``,
and ``starts.py`` starts chains from such a fit.
"""

from numpyro_bnp.fitting.diagnosis import ConvergenceWarning
from numpyro_bnp.fitting.gibbs import fit, load
from numpyro_bnp.fitting.result import Fit
from numpyro_bnp.fitting.variational import NaturalSVI
from numpyro_bnp.fitting.variational_result import VariationalFit

__all__ = ["ConvergenceWarning", "Fit", "NaturalSVI", "VariationalFit", "fit", "load"]
