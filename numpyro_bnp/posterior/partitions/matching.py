"""Which cluster of a partition each atom of each draw stands for.

Where clusters overlap, an atom that is exactly one of them still draws rows that the partition
gives to its neighbours. To divide the atom as its rows are divided would count that doubt twice,
since each row's probabilities of the atoms hold it already. So an atom's rows are compared with the
labels that a cluster's own atom is *expected* to hold:

1. In each draw, an atom and a cluster are *partners* if each is the other's best match.
2. The rows of a cluster's partners, over all the draws, give its expected labels.
3. The labels of an atom's rows are taken as a mixture of those of some clusters, and its shares are
   the likeliest weights of that mixture. A partner shares only with clusters that have none in that
   draw. So it is whole, unless the draw has merged its cluster with another.
"""

from typing import Annotated, TypeAlias

import numpy as np

from numpyro_bnp.ops.padding import padded_size

#: How many of each atom's rows the partition puts in each cluster.
Overlaps: TypeAlias = Annotated[np.ndarray, "draws slots clusters"]

# Steps of EM for the shares. Their error falls at least as one over this number, to about the
# Monte Carlo error of a probability from 10,000 draws.
_STEPS = 100
# A share that is not ruled out stays above this, so that each cluster has an atom in every draw.
_LEAST_SHARE = 1e-12
# Most clusterings have no more clusters than this, and so share a compiled program. Speed only.
_PADDING_STEP = 8


def _partners(overlaps: Overlaps) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's best atom in each draw, and whether it is that atom's best cluster too.

    A match is the cosine between two sets of rows. The plain count of common rows would give a wide
    atom to a large neighbour, which may well have most of its rows.
    """
    of_atoms, of_clusters = (np.sqrt(overlaps.sum(axis, keepdims=True).clip(1)) for axis in (2, 1))
    atoms, clusters = (overlaps / of_atoms).argmax(1), (overlaps / of_clusters).argmax(2)
    return atoms, np.take_along_axis(clusters, atoms, 1) == np.arange(overlaps.shape[2])


def _expected_labels(overlaps: Overlaps, atoms: np.ndarray, paired: np.ndarray) -> np.ndarray:
    """For each cluster, the shares of its partner's rows that have each label.

    An entry uses only the draws in which both clusters have partners, and so are not merged.
    """
    both = paired[:, :, None] & paired[:, None, :]
    held = overlaps[np.arange(len(atoms))[:, None], atoms]
    means = held.sum(0, float, where=both) / both.sum(0).clip(1) + np.diag(~paired.any(0))
    return means / means.sum(1, keepdims=True)


def _likeliest_shares(counts: np.ndarray, allowed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The weights of the allowed rows of ``expected`` that best explain each row of ``counts``."""
    # NumPy is slow along a short last axis, so the clusters come first.
    counts, allowed = counts.T.astype(float, "C"), allowed.T.astype(float, "C")
    shares, least = counts * allowed, _LEAST_SHARE * allowed
    for _ in range(_STEPS):
        shares *= expected @ (counts / np.maximum(expected.T @ shares, _LEAST_SHARE**2))
        shares = np.maximum(shares / shares.sum(0), least)
    return shares.T


def shares_of_atoms(overlaps: Overlaps) -> Annotated[np.ndarray, "draws slots clusters+1"]:
    """Each cluster's share of each atom. The last column is 1 for the atoms with no rows."""
    # Most atoms are empty, so each draw's others are moved to the front, and the rest are cut off.
    is_empty = np.einsum("sak->sa", overlaps) == 0
    slots = is_empty.argsort(1, stable=True)[:, : (~is_empty).sum(1).max()]
    kept = np.arange(len(slots))[:, None], slots
    shares = np.zeros((*is_empty.shape, overlaps.shape[2] + 1), np.float32)
    shares[*kept, :-1], shares[..., -1] = _shares(overlaps[kept]), is_empty
    return shares


def _shares(overlaps: Overlaps) -> Annotated[np.ndarray, "draws slots clusters"]:
    atoms, paired = _partners(overlaps)
    draws, clusters = paired.nonzero()
    partners = draws, atoms[paired]
    allowed = overlaps > 0  # no cluster has a share of an atom that holds none of its rows
    allowed[partners] &= ~paired[draws]
    allowed[*partners, clusters] = True
    shares = allowed.astype(np.float32)
    divided, expected = allowed.sum(2) > 1, _expected_labels(overlaps, atoms, paired)
    shares[divided] = _likeliest_shares(overlaps[divided], allowed[divided], expected)
    return shares


def with_empty_clusters(shares: np.ndarray, axis: int) -> np.ndarray:
    """Add zeros along the axis of the clusters, up to one of a few lengths."""
    widths = [(0, 0)] * shares.ndim
    widths[axis] = 0, padded_size(shares.shape[axis], _PADDING_STEP) - shares.shape[axis]
    return np.pad(shares, widths)
