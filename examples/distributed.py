"""Fit a mixture in two processes, each with half of the rows, and compare with one process.

With no --rank, this starts the processes on this machine. On a cluster, start one on each machine
with PYTHONHASHSEED=0, its --rank and the first one's --address. Run it again to continue from a
checkpoint.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import cli
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnp as bnp

BASE = bnp.families.DiagonalNormal(np.zeros(2), 0.01, 2.0, 1.0)
MEANS = np.array([[-8.0, 0.0], [0.0, 6.0], [0.0, -6.0], [8.0, 0.0]])


def model(y):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, BASE), truncation=12)
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def load(part, rows):
    """This stands for reading a file. The two differ in length and in their clusters."""
    rng = np.random.default_rng(part)
    return rng.normal(MEANS[part + rng.choice(3, rows + part, p=[0.5, 0.3, 0.2])])


def fit(y, args, checkpoint):
    engine, key = bnp.NaturalSVI(model, tolerance=0), jax.random.key(0)
    result = engine.load(checkpoint, y) if checkpoint.exists() else None
    first = jax.process_index() == 0
    if first and result:
        print(f"continuing from step {len(result.losses)}", flush=True)
    while result is None or len(result.losses) < args.steps:
        result = engine.run(key, args.every, y, init_state=result, progress_bar=False)
        if first:
            result.save(checkpoint)
    if first:
        counts = np.sort(result.counts["G"])[::-1]
        print(f"loss for each row {result.losses[-1] / len(y):.3f}, shares", end=" ")
        print((counts[counts > 1] / len(y)).round(3), flush=True)


def work(args):
    jax.distributed.initialize(
        args.address,
        2,
        args.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.address,
        heartbeat_timeout_seconds=30,
    )
    fit(bnp.shard(load(args.rank, args.rows)), args, args.checkpoint)


def start(args, checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = [f"--{name}={getattr(args, name)}" for name in ("rows", "steps", "every")]
    options += [f"--address={address}", f"--checkpoint={checkpoint}"]
    command, env = [sys.executable, __file__, *options], {"PYTHONHASHSEED": "0", **os.environ}
    return [subprocess.Popen([*command, f"--rank={i}"], env=env) for i in range(2)]


def main(args):
    with tempfile.TemporaryDirectory() as folder:
        print("Two processes:", flush=True)
        processes = start(args, args.checkpoint or Path(folder, "two.npz"))
        if any([process.wait() for process in processes]):
            sys.exit("A process failed. Run again with the same --checkpoint to continue.")
        print("One process:")
        fit(np.r_[load(0, args.rows), load(1, args.rows)], args, Path(folder, "one.npz"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="in each process")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--checkpoint", type=Path, help="a file that every process can read")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--address", help="host:port")
    args = cli.parse(parser, rows=500, steps=20)
    (main if args.rank is None else work)(args)
