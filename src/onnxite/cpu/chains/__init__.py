"""Consecutive kernels that run together, a few rows at a time."""
