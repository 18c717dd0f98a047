"""Relocatable ELF objects, which hold the native code of every platform that Onnxite runs on.

LLVM writes them for any calling convention, so one joiner and one loader serve all.
"""
