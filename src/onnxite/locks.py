"""One compile runs at a time in a process.

Expressions are interned in shared tables, and LLVM's target machines are not thread-safe. Little is
lost, since a compile holds the GIL or llvmlite's lock throughout. A fork waits for the compile
under way, so that no child inherits those tables, or a module, half made.
"""

import logging  # noqa: F401 (see below)
import os
import threading

compiling = threading.RLock()

# Handlers run newest first, so `logging` is imported above: a fork must not hold its lock while it
# waits for a compile that may log.
if hasattr(os, "register_at_fork"):  # Windows has none, and is refused when a model is compiled
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )
