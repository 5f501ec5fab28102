"""One call from a model to an answer, with a verdict on it: ``fit`` and ``NaturalSVI``.

For ``fit``, ``run.py`` decides how long the chains run, and ``reservoir.py`` which draws are kept.
``diagnosis.py`` judges them, ``result.py`` is what the user gets, and ``storage.py`` its file.
``answers.py`` has what that result shares with the one of ``variational.py``.
"""

from numpyro_bnp.fitting.diagnosis import ConvergenceWarning
from numpyro_bnp.fitting.result import Fit, load
from numpyro_bnp.fitting.run import fit
from numpyro_bnp.fitting.variational import NaturalSVI
from numpyro_bnp.fitting.variational_result import VariationalFit

__all__ = ["ConvergenceWarning", "Fit", "NaturalSVI", "VariationalFit", "fit", "load"]
