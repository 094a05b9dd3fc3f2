"""Plumbing: array modules, threads, BLAS, the GPU, worker processes and the scheduler."""
