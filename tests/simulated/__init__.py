"""A simulated accelerator: real numbers and the real `cuda` or `mps` branches, on a CPU.

    pytest --simulate h100      # or t4, or m1

runs the tests that ask for the `accelerator`, `cuda` or `card` fixture, and `test_cards.py` does so
for each card. Every tensor is a CPU tensor whose storage is marked with where it is said to be.

Like a real device, it refuses operands on mixed devices, inputs that a kernel does not take, and
allocations past its memory. Unlike one, it also refuses a race between streams, and it counts
launches, bytes and host waits (`counts.counted`). It says nothing of speed, of the allocator's
fragmentation or of a real kernel's rounding, and it does not reach into child processes.
A CUDA card also captures and replays graphs (`graphs.py`).

Triton's kernels run in its interpreter in the tests of kernels and of the forward pass. In whole
runs torch computes each launch instead, unless `--interpret` is given (`triton_launches.py`).
"""
