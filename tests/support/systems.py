"""Tests of what only one system has."""

import sys

import pytest

ON_WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(ON_WINDOWS, reason="needs fork, signals, modes or symbolic links")
windows_only = pytest.mark.skipif(not ON_WINDOWS, reason="needs Windows")
