"""Host operators, by stable name: what native code calls back into Python for."""
