"""Linux with glibc."""

from onnxite.platforms.interface import Platform
from onnxite.platforms.linux import threads

LINUX = Platform(name="linux", threads=threads)
