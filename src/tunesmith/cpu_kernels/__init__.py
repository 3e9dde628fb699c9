"""The CPU kernels: plain loops over SIMD vectors, which Numba compiles for the machine at hand.

`backends.cpu` calls them. Only the process that compiles them imports the modules of this package,
so the sizes that a caller must know are here.
"""

# The types of an array's values. A matmul computes in one of the first three.
FP32, BF16, INT16, FP16 = range(4)

LINE = 16  # words of 32 bits in a cache line
TILE_ROWS = 6  # of results, that the registers hold
PANEL = 64  # rows of a matmul's right operand that are packed side by side
GROUP = 48  # rows of its left operand that are packed together: whole tiles and whole vectors
BLOCK = 768  # the most values of a row that are packed together
PASS_WORDS = 1664  # of depth, in the panels that a thread holds: 416 KiB, for its L2 cache
MOST_HEAD_DIM = 256
SCRATCH_WORDS = 2**20  # that each thread may use. What it does not touch is free.
