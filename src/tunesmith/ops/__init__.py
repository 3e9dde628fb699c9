"""The Pack, and the reference form of each operation in plain torch. Kernels are in `backends`."""
