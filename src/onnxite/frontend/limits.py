"""How large a model may be. Beyond these, it is refused before it can exhaust the machine."""

MAX_NESTING = 48  # subgraphs and function calls inside one another
MAX_NODES = 1_000_000  # once every function call is inlined
# Nodes are traced again for each rank or shape that a branch or a loop leaves open.
MAX_TRACES_PER_NODE = 64  # on average
SPARE_TRACES = 4000
MAX_RANK = 32
MAX_OPEN_LENGTH = 8  # of a shape or a list of axes whose very length arrives at run time

# Not a refusal: how many undecided ranks are followed at once, each doubling the code.
# Twice as many are, where rejoining would leave a known value to run time.
MAX_OPEN_FORKS = 3
