"""The few sizes to which data are padded, so that one compiled program serves many data sets."""

import numpy as np

# These bear only on speed. There are this many sizes between one power of two and the next, so the
# padding of many rows costs about 2% on average.
_SIZES_IN_AN_OCTAVE = 16
#: With more rows than this, even that would cost more than compiling again.
MOST_PADDED_ROWS = 2**17
#: Few independent rows are padded to a multiple of this, which costs little beside a step's rest.
STEP_OF_ROWS = 64


def padded_size(size: int, least_step: int, in_an_octave: int = _SIZES_IN_AN_OCTAVE) -> int:
    """The first of the few sizes that holds ``size``. They are at least ``least_step`` apart."""
    step = max(least_step, (1 << size.bit_length()) // (2 * in_an_octave))
    return -(-size // step) * step


def padded_groups(count: int) -> int:
    """As :func:`padded_size`, for groups of rows such as documents or sequences.

    They are fewer than rows, so their sizes lie further apart, and the padding adds about 4% to
    their number. Fewer than eight are not padded, and fewer than sixteen only to an even number.
    """
    return padded_size(count, int(np.clip(2 ** (count.bit_length() - 3), 1, 4)), 8)
