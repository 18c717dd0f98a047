"""Gradients, losses and optimizers."""
