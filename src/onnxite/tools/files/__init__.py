"""Ordinary files as a model's inputs, and its outputs as ordinary files."""
