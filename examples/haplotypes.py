"""Phase the genotypes of two populations that share haplotypes, and fill their gaps."""

import argparse

import cli
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp


def model(genotypes, missing, population):
    base = dist.Bernoulli(0.5).expand([genotypes.shape[1]]).to_event(1)
    gamma, alpha = (numpyro.sample(name, dist.Gamma(2.0, 0.5)) for name in ("gamma", "alpha"))
    G0 = bnp.measure("G0", bnp.DirichletProcess(gamma, base), truncation=64)
    with numpyro.plate("populations", population.max() + 1):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
    with numpyro.plate("people", len(genotypes)):
        reads = bnp.Genotype(G[population], error_rate=0.005, missing=missing)
        numpyro.sample("y", reads, obs=genotypes)


def simulate(people=100, markers=40):
    """Mosaics of six founders, in other proportions in each population, with 5% of gaps."""
    rng, population = np.random.default_rng(0), np.arange(people) % 2
    founders, shares = rng.integers(2, size=(6, markers)), rng.dirichlet(np.ones(6), 2)
    pieces = np.array([rng.choice(6, (2, markers), p=shares[j]) for j in population])
    sources = np.take_along_axis(pieces, np.cumsum(rng.random(pieces.shape) < 0.01, -1), -1)
    truth = founders[sources, np.arange(markers)]
    return np.where(rng.random((people, markers)) < 0.05, np.nan, truth.sum(1)), population, truth


def main(args):
    if args.csv:
        table = pd.read_csv(args.csv)
        population, truth = pd.factorize(table.pop("population"))[0], None
        genotypes = table.to_numpy(float)
    else:
        genotypes, population, truth = simulate()
    sweeps = {"num_warmup": args.sweeps, "num_samples": args.sweeps}
    found = bnp.phase_blocks(
        jax.random.key(0), model, genotypes, population, block_sizes=args.block_sizes, **sweeps
    )
    print("The first person, with a mark under each doubtful phase:")
    print(*("".join(map(str, row)) for row in found.haplotypes[0]), sep="\n")
    print("".join(np.where(found.confidence[0] < 0.9, "?", " ")))
    for j in np.unique(population):
        haplotypes, shares = found.frequencies(population == j, slice(10))
        print(f"Population {j}, at the first ten markers:")
        for haplotype, draws in zip(haplotypes[:4], shares.T, strict=False):
            print(f"  {''.join(map(str, haplotype))}  {draws.mean():.2f} ± {draws.std():.2f}")
    if truth is not None:
        pairs = zip(found.haplotypes, truth, strict=True)
        flips = np.concatenate([np.diff((a[0] != b[0])[b.sum(0) == 1]) for a, b in pairs])
        right = (found.genotypes == truth.sum(1))[np.isnan(genotypes)]
        print(f"Switch error {flips.mean():.1%}; {right.mean():.1%} of the gaps are filled rightly")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", help="a population column, and one of 0, 1, 2 for each marker")
    parser.add_argument("--block-sizes", type=int, nargs="+", default=[10, 20])
    parser.add_argument("--sweeps", type=int, default=50)
    main(cli.parse(parser, sweeps=3, block_sizes=[20]))
