"""Operators that make a tensor from positions, or at random."""
