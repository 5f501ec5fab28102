"""Random keys on demand."""

from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.types import Key

# One split gives this many keys, of which the last seeds the next split. It bears only on the size
# of the program, and most steps need no second split.
_BLOCK_KEYS = 16


class Keys:
    """A stream of keys, for use within one trace. Each call returns a fresh key.

    Keys are split off in blocks, since a split for every call would enlarge the compiled program.
    """

    def __init__(self, key: Key) -> None:
        self.key, self.block, self.count = key, key, 0

    def __call__(self) -> Key:
        position = self.count % (_BLOCK_KEYS - 1)
        if position == 0:
            self.block = threefry.split(self.key, _BLOCK_KEYS)
            self.key = self.block[-1]
        self.count += 1
        return self.block[position]
