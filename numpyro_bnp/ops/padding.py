"""The few sizes to which data are padded, so that one compiled program serves many data sets."""

# These bear only on speed. There are this many sizes between one power of two and the next, so the
# padding of many rows costs about 2% on average.
_SIZES_IN_AN_OCTAVE = 16
#: With more rows than this, even that would cost more than compiling again.
MOST_PADDED_ROWS = 2**17


def padded_size(size: int, least_step: int) -> int:
    """The first of the few sizes that holds ``size``. They are at least ``least_step`` apart."""
    step = max(least_step, (1 << size.bit_length()) // (2 * _SIZES_IN_AN_OCTAVE))
    return -(-size // step) * step
