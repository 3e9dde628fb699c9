"""CPU kernels in C, which are compiled for the machine on first use. All of them are optional."""
