"""Switch errors beside Beagle's. --data names a folder with daly_5q31, kg_chr21 and kg_chr4."""

import gzip
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from harness import KEY, Clock, main, peak_gigabytes, report

import numpyro_bnp as bnp


def model(genotypes, missing, population=None, truncation=64):
    base = dist.Bernoulli(0.5).expand([genotypes.shape[1]]).to_event(1)
    gamma = numpyro.sample("gamma", dist.Gamma(2.0, 0.5))

    G = bnp.measure("G0", bnp.DirichletProcess(gamma, base), truncation)
    if population is not None:
        alpha = numpyro.sample("alpha", dist.Gamma(2.0, 0.2))
        with numpyro.plate("populations", population.max() + 1):
            G = bnp.measure("G", bnp.DirichletProcess(alpha, G))[population]
    numpyro.sample("y", bnp.Genotype(G, error_rate=0.005, missing=missing), obs=genotypes)


def load(folder, name):
    """Genotypes, true haplotypes with NaN where unknown, populations and positions."""
    folder = Path(folder) / name
    positions = pd.read_csv(folder / "snps.csv")["position"].to_numpy()
    table = pd.read_csv(next(folder.glob("*haplotypes.csv")))
    truth = table.iloc[:, -len(positions) :].to_numpy(float).reshape(-1, 2, len(positions))
    if "population" in table:
        return truth.sum(1), truth, table["population"].to_numpy()[::2], positions
    children = pd.read_csv(folder / "trio_genotypes.csv").query("role == 'child'")
    return children.iloc[:, 2:].to_numpy(float), truth, None, positions


def switches(haplotypes, truth):
    """Errors and chances, between consecutive heterozygous sites of known phase."""
    errors = chances = 0
    for ours, true in zip(haplotypes, truth, strict=True):
        flipped = (ours[0] != true[0])[true.sum(0) == 1]
        errors, chances = errors + np.diff(flipped).sum(), chances + len(np.diff(flipped))
    return np.array([errors, chances])


def beagle(genotypes, positions):
    calls = np.array(["0/0", "0/1", "1/1", "./."])[np.nan_to_num(genotypes, nan=3).astype(int)]
    people = [f"p{i}" for i in range(len(calls))]
    lines = [["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT", *people]]
    for position, column in zip(positions, calls.T, strict=True):
        lines.append(["1", str(position), ".", "A", "C", ".", "PASS", ".", "GT", *column])
    with tempfile.TemporaryDirectory() as folder:
        text = "".join("\t".join(line) + "\n" for line in lines)
        Path(folder, "in.vcf").write_text("##fileformat=VCFv4.2\n" + text)
        command = ["beagle", f"gt={folder}/in.vcf", f"out={folder}/out"]
        subprocess.run(command, check=True, capture_output=True)
        with gzip.open(f"{folder}/out.vcf.gz", "rt") as file:
            rows = [line.split()[9:] for line in file if not line.startswith("#")]
    return np.array([[call.split("|") for call in row] for row in rows], int).transpose(1, 2, 0)


def regions(args):
    for name in "daly_5q31", "kg_chr21", "kg_chr4":
        genotypes, truth, _, positions = load(args.data, name)
        found = []
        for seed in range(int(args.seeds or 4)):
            cpu = time.process_time()
            with Clock() as clock:
                haplotypes = bnp.phase_blocks(jax.random.key(seed), model, genotypes).haplotypes
            errors, chances = switches(haplotypes, truth)
            found.append(errors)
            print(
                f"{name}, seed {seed}: {errors} switches in {chances}, {clock.running:.1f} s and "
                f"{clock.compiling:.1f} s to compile, {time.process_time() - cpu:.1f} CPU s in all",
                flush=True,
            )
        if shutil.which("beagle"):
            with Clock() as clock:
                theirs = switches(beagle(genotypes, positions), truth)[0]
            print(f"  Beagle: {theirs / chances:.2%} in {clock.total:.1f} s")
            report(f"Switch errors, {name}", np.mean(found), "Beagle", theirs)


def small_population(args):
    """A few people of one population: alone, pooled with the others, and in an HDP."""
    for name, small in [("kg_chr21", "YRI")]:
        genotypes, truth, names, _ = load(args.data, name)
        rng, totals = np.random.default_rng(0), dict.fromkeys(["alone", "pooled", "HDP"], 0)
        others = rng.permutation(np.flatnonzero(names != small))[:100]
        panels = rng.permutation(np.flatnonzero(names == small))[:60].reshape(6, 10)
        for i, panel in enumerate(panels):
            both = np.r_[panel, others]
            settings = (panel, None), (both, None), (both, pd.factorize(names[both])[0])
            for label, (people, population) in zip(totals, settings, strict=True):
                key = jax.random.fold_in(KEY, i)
                found = bnp.phase_blocks(key, model, genotypes[people], population, block_sizes=16)
                totals[label] += switches(found.haplotypes[:10], truth[panel])
        print(f"{name}, six panels of 10 {small}, with 100 others:")
        for label, (errors, chances) in totals.items():
            print(f"  {label}: {errors} switches in {chances}, {errors / chances:.2%}", flush=True)


def larger(args):
    """Ten times the people, made by pairing the true haplotypes at random. One block size."""
    truth = load(args.data, "kg_chr21")[1]
    pool = truth.reshape(-1, truth.shape[-1])
    truth = pool[np.random.default_rng(0).integers(len(pool), size=(10 * len(truth), 2))]
    with Clock() as clock:
        bnp.phase_blocks(KEY, model, truth.sum(1), block_sizes=16)
    print(f"{len(truth)} people: {clock.running:.0f} s, peak {peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    warnings.simplefilter("once", bnp.TruncationWarning)
    main(
        regions,
        small_population,
        larger,
        data="the folder of haplotype data",
        seeds="how many, for the regions",
    )
