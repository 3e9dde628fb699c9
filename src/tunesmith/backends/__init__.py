"""Devices, precision, matmul back ends, memory accounting and communication between workers."""
