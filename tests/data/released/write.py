"""Wrote the draws, fits, sites and fields beside it, which record what version 0.1.0 did.

Run it only at commit 0c24233, with this folder and ``tests/released.py`` copied in. At any later
commit it would replace the promises with whatever the code does by then.

    PYTHONPATH=.:tests python tests/data/released/write.py
"""

import json

import numpy as np
import released
from helpers import fit, vi
from released import FOLDER

import numpyro_bnp as bnp


def write_json(name, table):
    """One entry a line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def data():
    rng = np.random.default_rng(0)
    topics = np.kron(np.eye(3), [0.5, 0.3, 0.2])
    return {
        "mixture": rng.normal(np.repeat([-8.0, 0.0, 8.0], [30, 20, 10]), 0.4),
        "topics": rng.multinomial(40, rng.dirichlet([0.5, 0.3, 0.2], 30) @ topics),
        "hmm": rng.normal(6.0 * (np.arange(60).reshape(2, 30) // 8 % 3 - 1), 0.4),
    }


def main():
    models = released.KINDS | released.MEASURES
    write_json("sites.json", {name: released.sites(model) for name, model in models.items()})
    write_json("fields.json", {name: released.fields(m) for name, m in released.KINDS.items()})
    for name, y in data().items():
        model = released.SAVED[name]
        kernel = bnp.AutoGibbs(model, keep_local=True)
        samples = fit(kernel, y, warmup=500, draws=100, options={"thinning": 10}).get_samples()
        np.savez(FOLDER / f"{name}_draws.npz", **samples)
        np.savez(FOLDER / f"{name}_answers.npz", y=y, **released.answers(name, samples, y))
        result = vi(model, y)
        result.save(FOLDER / f"{name}_fit.npz")
        further = released.continued(name, result, y).losses
        np.savez(
            FOLDER / f"{name}_contents.npz", further=further, **released.contents(name, result)
        )


if __name__ == "__main__":
    main()
