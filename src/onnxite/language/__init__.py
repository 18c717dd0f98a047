"""Generating tokens and text with a causal language model."""

from onnxite.language.generation import LanguageModel, language_model

__all__ = ["LanguageModel", "language_model"]
