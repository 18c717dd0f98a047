"""Tests have a cache of their own, verify after each pass, and leave no custom operator behind."""

import os
import shutil
import tempfile

import pytest

from onnxite.driver import pipeline


def pytest_configure(config):
    folder = os.environ["ONNXITE_CACHE_DIR"] = tempfile.mkdtemp(prefix="onnxite-cache-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["ONNXITE_COMPILE_WORKERS"] = "0"  # the tests keep every core busy
    pipeline.VERIFY_EACH_PASS = True


@pytest.fixture(autouse=True)
def own_operators():
    """Custom operators that the test registers end with it."""
    from onnxite.custom import CUSTOM

    before = dict(CUSTOM)
    yield
    CUSTOM.clear()
    CUSTOM.update(before)
