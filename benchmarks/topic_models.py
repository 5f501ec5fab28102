"""Held-out perplexity against time, beside tomotopy and gensim, and a million documents."""

import importlib.util
import logging
import time
import warnings
from itertools import product
from pathlib import Path

import harness
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import KEY, Clock
from scipy import sparse

import numpyro_bnp as bnp

SMOOTHING, TRUNCATION, SECONDS = 0.01, 200, (6, 20, 60)


def model(counts, truncation=TRUNCATION):
    gamma, alpha = (numpyro.sample(name, dist.Gamma(2.0, 0.2)) for name in ("gamma", "alpha"))
    base = bnp.families.Categorical(np.full(counts.shape[1], SMOOTHING))
    G0 = bnp.measure("G0", bnp.DirichletProcess(gamma, base), truncation)
    with numpyro.plate("docs", len(counts)):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
        numpyro.sample("words", bnp.BagOfWords(G), obs=counts)


def natural_svi(train):
    for steps in 15, 60, 240:
        with Clock() as clock:
            fit = bnp.NaturalSVI(model, 128).run(
                KEY, steps, bnp.as_counts(train), progress_bar=False
            )
        found = bnp.topics(fit, "G0", min_share=0)
        yield clock.running, clock.compiling, found.probs, found.shares


def gibbs(train):
    """Each report averages the draws since the one before. The start is timed too."""
    kernel, args = bnp.AutoGibbs(model, verbose=False), (bnp.as_counts(train),)
    sweep = jax.jit(lambda state, args: kernel.sample(state, args, {}))
    with Clock() as clock:
        state = jax.block_until_ready(sweep(kernel.init(KEY, 0, None, args, {}), args))
    spent = clock.running
    for limit in SECONDS:
        start, total = time.time() - spent, None
        while spent < limit:
            state = sweep(state, args)
            draw = [np.asarray(state.z[name], float) for name in ("G0_probs", "G0_weights")]
            total = draw if total is None else [a + b for a, b in zip(total, draw, strict=True)]
            spent = time.time() - start
        if total is not None:
            yield spent, clock.compiling, total[0] / total[0].sum(1, keepdims=True), total[1]


def until(step, read):
    spent = 0.0
    for limit in SECONDS:
        start = time.time() - spent
        while (spent := time.time() - start) < limit:
            step()
        yield spent, 0.0, *read()


def tomotopy_run(train, make):
    import tomotopy

    peer = make(tomotopy)
    for start, stop in zip(train.indptr[:-1], train.indptr[1:], strict=True):
        peer.add_doc(list(map(str, np.repeat(train.indices[start:stop], train.data[start:stop]))))
    peer.train(0, workers=2)

    def read():
        sizes = np.asarray(peer.get_count_by_topics(), float)
        live = np.flatnonzero(sizes)
        counts = np.full((len(live), train.shape[1]), SMOOTHING)
        seen = [peer.get_topic_word_dist(k, normalize=False) for k in live]
        counts[:, list(map(int, peer.used_vocabs))] = seen
        return counts / counts.sum(1, keepdims=True), sizes[live]

    return until(lambda: peer.train(2, workers=2), read)


def tomotopy_hdp(train):
    return tomotopy_run(train, lambda t: t.HDPModel(initial_k=100, eta=SMOOTHING, seed=0))


def tomotopy_lda(train):
    return tomotopy_run(train, lambda t: t.LDAModel(k=100, eta=SMOOTHING, seed=0))


def gensim_hdp(train):
    from gensim import matutils, models

    logging.disable(logging.WARNING)
    corpus = list(matutils.Sparse2Corpus(sparse.csr_matrix(train), documents_columns=False))
    words = {i: str(i) for i in range(train.shape[1])}
    with Clock() as clock:
        peer = models.HdpModel(corpus, words, max_time=SECONDS[-1], eta=SMOOTHING, random_state=0)
    shares, topics = peer.hdp_to_lda()
    yield clock.total, 0.0, topics / topics.sum(1, keepdims=True), shares


def load_yardstick(path):
    spec = importlib.util.spec_from_file_location("yardstick", path)
    spec.loader.exec_module(yardstick := importlib.util.module_from_spec(spec))
    return yardstick


def perplexity(args):
    if not (args.yardstick and args.corpora):
        return print("no --yardstick and --corpora were given, so it is skipped")
    yardstick, methods = load_yardstick(args.yardstick), [natural_svi, gibbs]
    methods += [tomotopy_hdp, tomotopy_lda] * harness.installed("tomotopy")
    methods += [gensim_hdp] * harness.installed("gensim")
    for folder in map(Path, args.corpora.split(",")):
        train, test = yardstick.split(yardstick.read_corpus(folder))
        for method in methods:
            for seconds, compiling, topics, shares in method(train):
                score = yardstick.perplexity(topics, shares, test)
                print(
                    f"{folder.name} {method.__name__}: {score:.0f} "
                    f"after {seconds:.1f} s + {compiling:.0f} s compiling",
                    flush=True,
                )


def made_up(size, lengths, mixing, seed):
    """Texts on 10 topics over 1,000 words. With no ``mixing``, each text has one topic."""
    rng = np.random.default_rng(seed)
    topics, weights = (
        rng.dirichlet(np.full(1000, 0.02), 10),
        np.eye(10)[rng.integers(10, size=size)],
    )
    weights = rng.dirichlet(np.full(10, mixing), size) if mixing else weights
    lengths = rng.integers(*lengths, size, endpoint=True)
    return sparse.csr_array(rng.multinomial(lengths, weights @ topics)), topics


def number(_):
    """How many topics hold over 0.1% of the words, and how many true ones are among them."""
    has_peer = harness.installed("tomotopy")
    shapes = (6000, (4, 4)), (3000, (4, 12)), (1000, (30, 50)), (400, (400, 400))
    for seed, ((size, lengths), mixing) in enumerate(product(shapes, (0, 0.1)), 200):
        counts, topics = made_up(size, lengths, mixing, seed)
        found = {}
        for truncation in 20, 100:
            engine, corpus = bnp.NaturalSVI(model, verbose=False), bnp.as_counts(counts)
            fit = engine.run(jax.random.key(seed), 200, corpus, truncation, progress_bar=False)
            found[f"truncation {truncation}"] = bnp.topics(fit, "G0").probs
        if has_peer:
            _, _, probs, sizes = next(tomotopy_hdp(counts))
            found["tomotopy"] = probs[sizes > 0.001 * sizes.sum()]
        overlaps = {name: np.sqrt(x) @ np.sqrt(topics).T for name, x in found.items()}
        parts = (f"{name} {len(x)} ({(x.max(0) > 0.9).sum()} true)" for name, x in overlaps.items())
        print(f"{lengths} words, mixing {mixing}: {', '.join(parts)}", flush=True)


def million(_):
    """Documents of 100 words, each from three of 50 topics over 50,000 words."""
    rng, size, length, width = np.random.default_rng(0), 1_000_000, 100, 50_000
    cumulative = rng.dirichlet(np.full(width, 0.01), 50).cumsum(1)
    pool = np.array([row.searchsorted(rng.random(20_000)) for row in cumulative], np.int32)
    words = np.empty((size, length), np.int32)
    for rows in np.split(words, 100):
        topics = rng.integers(50, size=(len(rows), 3))[:, np.arange(length) % 3]
        rows[:] = pool[topics, rng.integers(20_000, size=rows.shape)]
    pointers = np.arange(0, words.size + 1, length, dtype=np.int32)
    matrix = sparse.csr_array(
        (np.ones(words.size, np.int32), words.ravel(), pointers), (size, width)
    )
    matrix.sum_duplicates()
    with Clock() as clock:
        engine = bnp.NaturalSVI(model, 2000)
        fit = engine.run(KEY, 500, bnp.as_counts(matrix), 100, progress_bar=False)
    peak = harness.peak_gigabytes() - 2 * words.nbytes / 1e9
    found = bnp.topics(fit, "G0")
    overlap = np.sqrt(found.probs) @ np.sqrt(np.diff(cumulative, prepend=0)).T
    print(
        f"{len(found)} topics, with {(overlap.max(0) > 0.9).sum()} of the true 50; a million "
        f"documents in {clock.running:.0f} s + {clock.compiling:.0f} s compiling, peak "
        f"{peak:.2f} GB beyond the corpus"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    harness.main(
        perplexity,
        number,
        million,
        yardstick="a Python file with read_corpus, split and perplexity",
        corpora="LDA-C folders, with commas between them",
    )
