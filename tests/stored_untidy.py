"""Programs of commit 8c3c86d on tables that ``as_table`` now reads in another way.

As with ``stored.py``, the files in ``data/stored`` came from running this file at that commit.
"""

from decimal import Decimal

import numpy as np
import pandas as pd
from stored import FOLDER, KEY, answers, fitted_answers, mixture_of, read_frame

import numpyro_bnp as bnp


def frame(name):
    tidy = read_frame()[20:50].reset_index(drop=True)
    red, odd = tidy["colour"] == "red", tidy.index % 3 == 0
    columns = {
        "size": tidy["size"],
        "sex": np.where(red, "Female", np.where(odd, " male", "Male")),
    }
    if name == "text":
        columns["dose"] = np.where(red, "12,5", np.where(odd, "NA", "2,5"))
        columns["town"] = np.resize(["Bath", "?", "York", "", "Bath"], len(tidy))
        return pd.DataFrame(columns)
    import pyarrow as pa

    if name == "dictionary":
        return pa.table(columns | {"visits": pa.array(tidy["visits"]).dictionary_encode()})
    prices = pa.array([Decimal("9.50") if x else Decimal("0.25") for x in red])
    columns["price"] = pd.Series(prices, dtype=pd.ArrowDtype(prices.type))
    columns["day"] = np.where(red, "2020-01-31", "2020-02-29")
    columns["row"] = np.delete(np.arange(33), [4, 9, 20])
    return pd.DataFrame(columns)


def program(name, **options):
    table = bnp.as_table(frame(name), verbose=False, **options)
    return mixture_of(bnp.families.Columns.from_data(table)), table


def write():
    for name in "text", "dictionary", "refused":
        model, table = program(name)
        fit = bnp.NaturalSVI(model, moves=False).run(KEY, 30, table)
        fit.save(FOLDER / f"{name}_variational.npz")
        found = {"counts": fit.counts["G"]}
        found |= {"labels": fitted_answers(fit)["labels"]} if name == "text" else {}
        np.savez(FOLDER / f"{name}_variational_answers.npz", **found)
    model, table = program("text")
    kernel = bnp.AutoGibbs(model, split_merge=0)
    fit = bnp.fit(KEY, model, table, kernel=kernel, num_chains=2, num_samples=10, ess=1, r_hat=100)
    fit.save(FOLDER / "text_chains.npz")
    np.savez(FOLDER / "text_answers.npz", **answers(model, fit.get_samples(), table))


if __name__ == "__main__":
    write()
