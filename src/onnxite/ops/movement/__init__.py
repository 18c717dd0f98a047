"""Operators that pick, rearrange or overwrite elements."""
