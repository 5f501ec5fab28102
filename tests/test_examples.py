"""Each example runs as a user would run it."""

import os
import subprocess
import sys
import time
from argparse import Namespace

import pytest
from helpers import ROOT

SCRIPTS = [p.name for p in sorted(ROOT.glob("examples/*.py")) if "__main__" in p.read_text()]


def run(folder, script, *args):
    command = [sys.executable, ROOT / "examples" / script, *args]
    environment = os.environ | {"MPLBACKEND": "Agg", "JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.example
@pytest.mark.parametrize("script", SCRIPTS)
def test_quick_mode(script, tmp_path):
    output = run(tmp_path, script, "--quick")
    assert output.strip() and ("Saved" in output) == any(tmp_path.glob("*.png"))
    if script == "distributed.py":
        two, one = (line for line in output.splitlines() if line.startswith("loss"))
        assert two == one


@pytest.mark.example
def test_processes_that_hash_differently_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    with pytest.raises(AssertionError, match="Start each with PYTHONHASHSEED=0"):
        run(tmp_path, "distributed.py", "--quick")


@pytest.mark.slow
def test_a_job_with_a_killed_process_fails_and_then_continues(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import distributed

    checkpoint = tmp_path / "fit.npz"
    first, second = distributed.start(Namespace(rows=2000, steps=10**6, every=5), checkpoint)
    try:
        while not checkpoint.exists() and first.poll() is None:
            time.sleep(0.2)
        second.kill()
        assert first.wait(timeout=180) != 0
    finally:
        first.kill(), second.kill()
    output = run(tmp_path, "distributed.py", "--quick", "--checkpoint", checkpoint)
    assert "continuing from step" in output
    two, one = (line for line in output.splitlines() if line.startswith("loss"))
    assert two == one


@pytest.mark.slow
def test_calibration(tmp_path):
    assert "consistent with a right sampler" in run(tmp_path, "calibration.py")
