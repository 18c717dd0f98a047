"""From what the user gave to a model's compiled forms, through the cache. Nothing here imports the
compiler until it must compile.
"""

import time

IMPORTED = time.time_ns()  # a source that changed since may differ from the code that runs here
