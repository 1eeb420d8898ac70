"""Benchmarks: the kernels beside their peers, and load tests of the daemon."""
