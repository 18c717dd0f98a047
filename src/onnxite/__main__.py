"""`python -m onnxite`."""

from onnxite.cli import main

main()
