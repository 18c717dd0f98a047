"""Outputs that the next run takes as inputs, and that stay where they are meanwhile."""
