"""Operators that work along axes: totals, scans, sorts and normalizations."""
