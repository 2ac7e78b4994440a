"""The size limits above which input is rejected. docs/config.md lists them."""

MAX_CONFIG_BYTES = 2**20
MAX_FILE_BYTES = 64 * 2**20
MAX_TEXT_LENGTH = 100_000  # characters in an expression, or in a line of a table
MAX_NESTING_DEPTH = 100  # levels in an expression
MAX_OPERATIONS = 200_000  # recorded from one call of a user's function
MAX_COORDINATES = 1024
MAX_ATOMS = 1000
MAX_SITES = 262_144
MAX_PYTHON_SITES = 4096
MAX_NEURONS = 2000
MAX_PATTERNS = 1000
MAX_NEIGHBOUR_ENTRIES = 4_000_000  # the site count times the maximum neighbour count
MAX_AXES = 3
MAX_BINS = 300_000
MAX_RANK = 1024
MAX_TENSOR_BINS = 4096  # along one CV
MAX_JOINT_BINS = 2**23  # in all pairs of CVs
MAX_STATE_ELEMENTS = 2**29  # in one actor's walkers
MAX_ACTORS = 10_000
MAX_TEMPERATURES = 10_000
