"""Each example runs as a user would run it."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

SCRIPTS = [p.name for p in sorted(ROOT.glob("examples/*.py")) if "__main__" in p.read_text()]


def run(folder, script, *args):
    command = [sys.executable, ROOT / "examples" / script, *args]
    environment = os.environ | {"MPLBACKEND": "Agg"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.example
@pytest.mark.parametrize("script", SCRIPTS)
def test_quick_mode(script, tmp_path):
    output = run(tmp_path, script, "--quick")
    assert output.strip() and ("Saved" in output) == any(tmp_path.glob("*.png"))


@pytest.mark.slow
def test_calibration(tmp_path):
    assert "consistent with a right sampler" in run(tmp_path, "calibration.py")
