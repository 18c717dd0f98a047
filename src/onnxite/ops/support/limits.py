"""How much code one node may become. Beyond these, it is refused before any is written."""

from onnxite.errors import UnsupportedError

MAX_LIST = 256  # values in a shape, or in a list of axes, pads or scales
MAX_CASES = 4096  # branches or terms that are spelled out one by one
MOST_GAINED_RANK = 8  # of a loop's state that gains an axis on each trip


def limit_cases(count: int, what: str) -> None:
    if count > MAX_CASES:
        raise UnsupportedError(f"it has {count:,} {what}; the limit is {MAX_CASES:,}")
