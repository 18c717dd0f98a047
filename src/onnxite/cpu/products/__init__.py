"""Sums of products: found, packed, and run in register tiles."""
