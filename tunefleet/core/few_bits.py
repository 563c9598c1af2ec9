"""How weights of a few bits lie in memory, for a kernel that multiplies them by bytes.

They go by strip of columns, block, word and column. Their scales and zero points have no words.
"""

WORD_BITS = 32
STRIP = 16
COLUMNS_AT_ONCE = 2 * STRIP
"""The columns are padded to a multiple of this, which is the widest tile."""
LARGEST_BYTE = 127
