"""Operators on quantized and packed tensors."""
