"""Gibbs in two processes on this machine. Run as a script, this file is one of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

TESTS = Path(__file__).parents[1]  # importing the helpers would start JAX too early
Y = np.random.default_rng(0).normal(np.resize([-5.0, 5.0], 41))
GROUP = np.arange(41) // 3 % 2


def chain(y, group):
    # These make arrays, which must wait until the processes have joined.
    from engines.test_sharding import hdp
    from helpers import KEY, fit

    import numpyro_bnp as bnp

    data = [bnp.shard(x, jax.devices()[:2]) for x in (y, group)]
    samples = fit(bnp.AutoGibbs(hdp, split_merge=1), *data, warmup=10, draws=20).get_samples()
    last = {name: np.asarray(x)[-1] for name, x in samples.items()}
    return {
        "loc": samples["G0_loc"],
        "resumed": bnp.AutoGibbs(hdp).init(KEY, 0, last, data, {}).z["G0_loc"],
        "labels": bnp.clusters(KEY, hdp, samples, *data).labels,
    }


@pytest.mark.slow
@pytest.mark.core
def test_two_processes_make_the_draws_of_two_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"PYTHONHASHSEED": "0", "JAX_NUM_CPU_DEVICES": "1"}
    paths = [tmp_path / f"{rank}.npz" for rank in range(2)]
    command = sys.executable, "-m", "engines.test_distributed"
    processes = [
        subprocess.Popen([*command, address, str(rank), path], env=environment, cwd=TESTS)
        for rank, path in enumerate(paths)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    expected = chain(Y, GROUP)["loc"]
    for found, y in zip(map(np.load, paths), np.array_split(Y, 2), strict=True):
        assert_allclose(found["loc"], expected, rtol=1e-4)
        assert_allclose(found["resumed"], expected[-1], rtol=1e-4)
        assert_array_equal(found["labels"] == found["labels"][0], (y > 0) == (y[0] > 0))


if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    np.savez(sys.argv[3], **chain(*(np.array_split(x, 2)[rank] for x in (Y, GROUP))))
