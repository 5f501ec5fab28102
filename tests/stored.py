"""Programs as a user of commit 8c3c86d wrote them, and the answers that they gave there.

They must stay as they are, since the files in ``data/stored`` came from them. To see how, run this
file at that commit. At any later one it would replace the promises with what the code does by then.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import log_likelihood

import numpyro_bnp as bnp

FOLDER, KEY = Path(__file__).parent / "data/stored", jax.random.key(0)
NAMES = "mixture", "sequence", "table", "columns"


def mixture_of(base):
    def model(y):
        alpha = numpyro.sample("alpha", dist.Gamma(2.0, 4.0))
        G = bnp.measure("G", bnp.DirichletProcess(alpha, base), 8)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", bnp.Mixture(G), obs=y)

    return model


def sequence_of(base):
    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 6)
        P = bnp.measure("P", bnp.MarkovTransitions(2.0, G, stickiness=5.0))
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=len(y)), obs=y)

    return model


def read_frame():
    return pd.read_csv(FOLDER / "rows.csv")


def program(name):
    """A model and its data."""
    frame, families = read_frame(), bnp.families
    if name == "mixture":
        y = frame["size"].to_numpy()
        return mixture_of(families.Normal.from_data(y)), y
    if name == "sequence":
        y = frame[["size", "depth"]].to_numpy()
        return sequence_of(families.MultivariateNormal.from_data(y)), y
    if name == "table":
        table = bnp.as_table(frame, verbose=False)
        return mixture_of(families.Columns.from_data(table)), table
    parts = {
        "size": families.Normal.from_data(frame["size"]),
        "depth": families.Normal.from_data(frame["depth"], width="learn"),
        "visits": families.Poisson.from_data(frame["visits"]),
    }
    return mixture_of(families.Columns(parts)), frame[list(parts)]


def answers(model, samples, y):
    return {
        "log_likelihood": log_likelihood(model, samples, y)["y"],
        "labels": bnp.clusters(KEY, model, samples, y).labels,
    }


def fitted_answers(fit):
    return {"labels": fit.clusters().labels, "weights": fit.get_samples()["G_weights"].mean(0)}


def estimator_answers(estimator):
    frame = read_frame()
    return {
        "labels": estimator.labels_,
        "predicted": estimator.predict(frame),
        "scores": estimator.score_samples(frame),
        "rough_probabilities": estimator.predict_proba(frame),
        "rough_weights": estimator.weights_,
    }


def write():
    from numpyro_bnp.estimators import DirichletProcessMixture

    rng, kind = np.random.default_rng(0), np.repeat([0, 1, 0, 1], [20, 12, 16, 12])
    columns = {
        "size": rng.normal(14.0 * kind).round(3),
        "depth": rng.normal(-9.0 * kind).round(3),
        "visits": rng.poisson(1 + 9 * kind),
        "colour": np.where(rng.random(60) < 0.1 + 0.8 * kind, "red", "blue"),
    }
    pd.DataFrame(columns).to_csv(FOLDER / "rows.csv", index=False)
    for name in NAMES:
        model, y = program(name)
        chains = bnp.fit(KEY, model, y, num_chains=2, num_samples=15, ess=1, r_hat=100)
        chains.save(FOLDER / f"{name}_chains.npz")
        np.savez(FOLDER / f"{name}_answers.npz", **answers(model, chains.get_samples(), y))
        variational = bnp.NaturalSVI(model).run(KEY, 50, y)
        variational.save(FOLDER / f"{name}_variational.npz")
        found = fitted_answers(variational) | {"counts": variational.counts["G"]}
        np.savez(FOLDER / f"{name}_variational_answers.npz", **found)
    estimator = DirichletProcessMixture(truncation=8, num_samples=40, random_state=0)
    (FOLDER / "estimator.pickle").write_bytes(pickle.dumps(estimator.fit(read_frame())))
    np.savez(FOLDER / "estimator_answers.npz", **estimator_answers(estimator))


if __name__ == "__main__":
    write()
