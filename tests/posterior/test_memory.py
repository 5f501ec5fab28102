"""Calls after a fit hold their results, and no larger array along the draws."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import KEY
from numpy.testing import assert_allclose

from numpyro_bnp.engines import pieces

PRELUDE = """
import numpy as np, pandas as pd
from numpyro_bnp.estimators import DirichletProcessMixture

rng = np.random.default_rng(0)
mixture = DirichletProcessMixture(engine="variational", random_state=0)

def blobs(rows, columns, clusters):
    centres = 6 * np.random.default_rng(1).normal(size=(clusters, columns))
    return rng.normal(centres[np.arange(rows) % clusters])
"""
CASES = {
    "many columns": "mixture.fit(X := blobs(200, 100, 3)).score(X), mixture.sample(200)",
    "many levels": """
frame = pd.DataFrame(blobs(5000, 2, 8), columns=["x", "y"])
frame["shop"] = pd.Categorical(rng.permutation(5000) % 1000)
assert mixture.fit(frame).clustering_.describe().shape[1] > 1000
""",
    "many rows": """
mixture.fit(blobs(1000, 4, 5))
mixture.score(X := blobs(100_000, 4, 5)), mixture.predict_proba(X), mixture.sample(100_000)
""",
}
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


@pytest.mark.parametrize("by", [np.add, np.logaddexp])
def test_a_reduction_counts_each_draw_once(by, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)  # three draws, so the last piece has spare room
    draws = np.random.default_rng(0).normal(-50, 3, size=(7, 4))
    found = pieces.reduce_in_pieces(by, lambda key, x: 2 * x, KEY, 7, draws)
    assert_allclose(found, by.reduce(2 * draws), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
@pytest.mark.parametrize("case", CASES)
def test_the_peak_stays_under_2_gb(case):
    code = "\n".join([PRELUDE, CASES[case], PEAK])
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    print(kilobytes := int(printed.split()[-1]))
    assert kilobytes < 2e6
