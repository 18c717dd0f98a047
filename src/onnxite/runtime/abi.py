"""The interface between a loader and object code. Old artifacts rely on it: only ever append.

Every field is an int64 word, and every function takes and returns such words.

    status = onnxite_entry(context, inputs, shapes)

`inputs` holds two words for each input: the address of its dense row-major data and that of its
dimensions. On success output `i` is the block in slot `i`, which the caller may take and later
free as the platform frees aligned blocks, and `shapes` holds the dimensions of all outputs, one
after another.

A model with states takes one more input, a *keeper*, and updates it. That is a context of its own,
of which `MAX_MEMORY`, `MEMORY` and `VALUES` are used, with a slot for each state; and after those,
the dimensions of all states. A run that fails leaves the dimensions as they were.

The entry computes in a floating-point mode of its own on every thread, and restores the caller's.
"""

from enum import IntEnum

ENTRY = "onnxite_entry"
RUNTIME_TABLE = "onnxite_runtime_v1"  # a function that returns the address of the `Table`
BRIDGE = "onnxite_bridge_v1"
BRIDGE_HOST = "onnxite_bridge_host_v1"  # for `Context.HOST`: calls the Python object `HOST_DATA`
BRIDGE_POLL = "onnxite_bridge_poll_v1"  # for `Context.POLL`: minds `DEADLINE` and Python's signals
WORD = 8
ALIGNMENT = 64
ERROR_VALUES = 32


class Context(IntEnum):
    """One call's state. A caller zeroes it, fills the first fields, and may reuse it."""

    TABLE = 0
    WEIGHTS = 1
    THREADS = 2
    MAX_MEMORY = 3  # bytes that the slots may hold
    HOST = 4  # status = host(context, operator, inputs, output slots, output shapes)
    PROFILE = 5  # 0, or a count and a capacity followed by room for that many `Event`s
    CANCEL = 6  # nonzero stops the run, at a loop's next trip or between a kernel's units
    SEED = 7  # of random operators that name none; a run draws anew, unless it is negative
    MEMORY = 8  # bytes that the slots hold
    FAULT = 9  # set by a checked build at an access out of bounds
    POLL = 10  # 0, or poll(context), which the calling thread asks wherever it minds `CANCEL`
    HOST_DATA = 11  # this and the next two are for the caller's `HOST` and `POLL` functions
    DEADLINE = 12
    POLLED = 13
    FLUSH_DENORMALS = 14  # nonzero makes denormal operands and results zero
    SIGNALLED = 15  # for `POLL` too: the thread on which Python handles signals
    VALUES = 16  # the numbers that a failed check's message quotes
    SLOTS = VALUES + ERROR_VALUES


class Slot(IntEnum):
    """A block of working memory, which grows on demand and is kept between runs."""

    ADDRESS = 0
    CAPACITY = 1
    WORDS = 2


class Table(IntEnum):
    """The native runtime's functions."""

    PARALLEL = 0  # (context, task, closure, units, cycles): a status, once the units have run
    RESERVE = 1  # (context, slot, bytes, bytes to keep): the block's address, or 0
    RELEASE = 2  # (context, slots): free every block
    CLOCK = 3  # (): nanoseconds
    RECORD = 4  # (context, kernel, start, flops, bytes)
    STOP = 5  # (): end the pool's idle threads
    RESEED = 6  # (context): a new `Context.SEED`, from the kernel
    ALLOW_MATRICES = 7  # (): 1 if the system lets this process use matrix registers
    RESERVE_OUTPUT = 8  # as `RESERVE`, for a block that the caller takes after each run
    WORDS = 9


class Event(IntEnum):
    KERNEL = 0
    START = 1
    END = 2
    FLOPS = 3
    BYTES = 4
    WORDS = 5


class Status(IntEnum):
    """A positive status is 1 plus the number of the check that failed."""

    OK = 0
    OUT_OF_MEMORY = -1
    CANCELLED = -2
    HOST_FAILED = -3
    NEEDS_CONVERSION = -4  # from the bridge: an argument is not a dense array of the right type
    OUT_OF_BOUNDS = -5


class Call(IntEnum):
    """What the bridge needs to call an entry with NumPy arrays, which it does without copying.

    result = bridge(call, tuple of arrays): a tuple of arrays, or a status
    """

    ENTRY = 0
    CONTEXT = 1
    NUMPY = 2  # the address of NumPy's table of C functions
    HEADER = 3  # the size of a Python object's header
    INPUT_COUNT = 4
    OUTPUT_COUNT = 5
    INPUTS = 6  # room for the entry's `inputs`
    SHAPES = 7  # room for the entry's `shapes`
    TYPES = 8  # for each input, then each output: the address of its NumPy dtype, and its rank
