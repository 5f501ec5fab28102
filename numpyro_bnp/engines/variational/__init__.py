"""Natural-gradient variational inference. ``fitting/variational.py`` has its public face.

``start.init`` and ``steps.step`` are pure functions of a state and a problem. ``stepper`` compiles
them. Around it, in ordinary Python, ``ascent`` sets the steps' sizes, ``search`` tries births and
merges between them, and ``loop`` runs the restarts and reaches a verdict.
"""

from numpyro_bnp.engines.variational.shuffling import Stream

__all__ = ["Stream"]
