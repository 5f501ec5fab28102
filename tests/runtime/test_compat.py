"""Releases that cannot work together are refused in words, before they can fail."""

import subprocess
import sys

from helpers import ROOT

CODE = """
import importlib.metadata, sys
real, faked = importlib.metadata.version, {"numpyro": "0.21.0", "jax": "0.12.0"}
importlib.metadata.version = lambda name: faked.get(name) or real(name)
sys.modules["numpyro"] = None  # importing it now fails, as it does with those releases
import numpyro_bnp
"""


def test_the_refusal_comes_before_numpyro_is_imported():
    done = subprocess.run([sys.executable, "-c", CODE], cwd=ROOT, capture_output=True, text=True)
    assert "NumPyro 0.21.0 does not work with jax 0.12.0" in done.stderr
