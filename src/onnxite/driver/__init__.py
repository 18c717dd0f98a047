"""From what the user gave to a model's compiled forms, through the cache. Nothing here imports the
compiler until it must compile.
"""
