"""Reads the pattern files of a Hopfield network."""

import re

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.formats.bonds import enumerate_rows, has_row_names
from raysample.limits import MAX_NEURONS, MAX_PATTERNS

_SIGNS = {"+": "1", "-": "-1"}
_SPIN = r"([-+]?[01](\.0*)?|[-+]+)"
_PATTERN_START = rf"[-+.]?\d|[-+]+( |$)|.* {_SPIN} {_SPIN}$"  # also matches a pattern whose first spin is mistyped


def _is_pattern_like(fields: list[str]) -> bool:
    """Whether a line before the data is a pattern, perhaps mistyped. The letters O, o, I and l resemble digits."""
    text = "".join(fields)
    is_mostly_spins = 2 * len(re.findall(r"[-+01OoIl]", text)) > len(text) and re.search(r"[-+01]", text)
    return bool(is_mostly_spins or re.match(_PATTERN_START, " ".join(fields)))


def _parse_spins(fields: list[str], location: str) -> list[float]:
    if all(re.fullmatch(r"[01]+|[-+]+", field) for field in fields):  # these need no separators
        fields = list("".join(fields))
    values: dict[str, float] = {}
    for field in dict.fromkeys(fields):
        try:
            values[field] = float(_SIGNS.get(field, field))
        except ValueError:
            values[field] = np.nan
        if values[field] not in (-1, 0, 1):
            raise InputError(f"{location}: a spin is 1 or -1, or 1 or 0, or + or -, not {field[:20]!r}")
    if len(fields) > MAX_NEURONS:
        raise InputError(f"{location}: a pattern may have at most {MAX_NEURONS:,} spins, not {len(fields):,}")
    return [values[field] for field in fields]


def read_patterns(text: str, path: str) -> Array:
    """Parse one pattern per line into a (pattern, spin) array of ±1."""
    rows: list[list[float]] = []
    line_numbers, has_digits, header = [], set(), (0, "")
    for line_number, line, fields in enumerate_rows(text, path):
        location = f"{path}, line {line_number}"
        is_header = len(fields) > 2 and fields == list(map(str, range(len(fields))))  # the header that pandas writes
        if not rows and (is_header or not _is_pattern_like(fields)):
            header = len(fields), line
            continue
        fields = fields[len(fields) == header[0] + 1 and has_row_names(header[1]) :]
        if re.search(r"[,;]\s*[,;]", line.strip(",; \t")):
            raise InputError(f"{location}: a cell is empty; give every spin of a pattern")
        rows.append(_parse_spins(fields, location))
        line_numbers.append(line_number)
        has_digits.add(fields[0].strip("+-") != "")
        if len(has_digits) > 1:
            raise InputError(f"{location}: write all patterns in numbers, or all in + and -")
        if len(rows[-1]) != len(rows[0]):
            raise InputError(f"{location}: this pattern has {len(rows[-1])} spins, but the first has {len(rows[0])}")
        if len(rows) > MAX_PATTERNS:
            raise InputError(f"{path}: a file may have at most {MAX_PATTERNS:,} patterns")
    if not rows or len(rows[0]) < 2:
        raise InputError(f"{path} holds no pattern; write each on one line, as in '1 -1 -1 1'")
    sizes = [len(block) for block in np.split(line_numbers, 1 + np.flatnonzero(np.diff(line_numbers) > 1))]
    if len(sizes) > 1 and min(sizes) == max(sizes) > 2:
        raise InputError(
            f"{path} has {len(sizes)} blocks of {sizes[0]} lines. If each is a picture, put it on one line; "
            "if each line is a pattern, remove the blank lines"
        )
    patterns = np.array(rows)
    if (patterns == 0).any() and (patterns == -1).any():
        raise InputError(f"{path} has both 0 and -1; write all spins as 1 or -1, or all as 1 or 0")
    return np.where(patterns > 0, 1.0, -1.0)
