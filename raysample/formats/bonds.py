"""Bond lists, and readers of coupling and field files."""

import re
from array import array
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.limits import MAX_NEIGHBOUR_ENTRIES, MAX_SITES, MAX_TEXT_LENGTH

_SEPARATORS = str.maketrans(dict.fromkeys(",;|\"'[]", " "))
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_NUMBERED_TITLE = re.compile(r"(?!None|Null)[A-Z][a-z]{3,}:?( \d+)+")  # such as "Sample 3"
_MISTYPED_NUMBERS = re.compile(r"(?=.*\d)[\W\dOoIl_]+")  # digits, punctuation, and the letters that resemble 0 and 1
_VALUE_NAMES = "coupling", "weight", "strength", "field", "value"


class Bonds(NamedTuple):
    site_count: int
    pairs: Array  # (bond, 2)
    strengths: Array

    def is_bipartite(self) -> bool:
        """Whether no cycle has odd length: then the bipartite double cover separates the two copies of each site."""
        first, second = self.pairs.T
        edges = np.append(first, second), np.append(second, first) + self.site_count
        _, component = csgraph.connected_components(
            coo_array((np.ones(len(edges[0])), edges), (2 * self.site_count,) * 2), False
        )
        return bool((component[: self.site_count] != component[self.site_count :]).all())

    def build_neighbour_table(self) -> tuple[Array, Array]:
        """Each site's neighbours and the strength of its bond to each, padded with zero strengths."""
        site, target = np.concatenate([self.pairs, self.pairs[:, ::-1]]).T
        order = np.argsort(site, kind="stable")
        degrees = np.bincount(site, minlength=self.site_count)
        if self.site_count * degrees.max() > MAX_NEIGHBOUR_ENTRIES:
            raise InputError(
                f"model: {self.site_count:,} sites times the largest number of neighbours, {degrees.max():,}, "
                f"may be at most {MAX_NEIGHBOUR_ENTRIES:,}"
            )
        slot = np.arange(len(site)) - np.repeat(np.cumsum(degrees) - degrees, degrees)
        neighbours, strengths = (
            np.zeros((self.site_count, degrees.max()), int),
            np.zeros((self.site_count, degrees.max())),
        )
        neighbours[site[order], slot], strengths[site[order], slot] = target[order], np.tile(self.strengths, 2)[order]
        return neighbours, strengths


def enumerate_rows(text: str, path: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the line number, uncommented text and fields of each line that has fields."""
    for line_number, line in enumerate(text.replace("−", "-").splitlines(), 1):
        if len(line) > MAX_TEXT_LENGTH:
            raise InputError(f"{path}, line {line_number}: a line may have at most {MAX_TEXT_LENGTH:,} characters")
        if error := _SPREADSHEET_ERROR.search(line):  # otherwise it would be parsed as a comment
            raise InputError(f"{path}, line {line_number}: a cell holds the spreadsheet error {error[0]}")
        content = line.partition("#")[0]
        if fields := content.translate(_SEPARATORS).split():
            yield line_number, content, fields


def has_row_names(header: str) -> bool:
    """Whether `header` starts with the unnamed index column that pandas and R write."""
    return bool(re.match(r'("")?[,;\t][^,;\t]', header))


def replace_decimal_commas(line: str) -> str:
    """Convert decimal commas to points if `line` uses semicolons as delimiters."""
    return re.sub(r"(?<=\d),(?=\d)", ".", line) if ";" in line.rstrip("; ") else line


def _is_title(fields: list[str], column_count: int) -> bool:
    """Whether a line before the data is a title or a header, and not a row whose first number is mistyped."""
    line, is_numeric = " ".join(fields), [bool(re.match(r"[-+]?\.?\d", field)) for field in fields]
    if _NUMBERED_TITLE.fullmatch(line):
        return True
    has_numeric_tail = len(fields) == column_count and all(is_numeric[1:])
    return not (is_numeric[0] or has_numeric_tail or _MISTYPED_NUMBERS.fullmatch(line))


def _read_entries(text: str, path: str, site_limit: int, example: str) -> tuple[Array, Array, Array]:
    """Parse lines like `example`: site indices, then a value. Return the line numbers, sites and values."""
    width, numbers, has_index, is_value_first = len(example.split()), array("d"), False, False
    for line_number, line, fields in enumerate_rows(text, path):
        if not numbers and _is_title(fields, width + has_index):
            has_index = len(fields) == width and has_row_names(line)
            is_value_first = len(fields) == width and fields[0].lower() in _VALUE_NAMES
            continue
        fields = (replace_decimal_commas(line).translate(_SEPARATORS).split() if ";" in line else fields)[has_index:]
        try:
            numbers.extend([line_number, *map(float, fields[is_value_first:] + fields[:is_value_first])])
        except ValueError:
            fields = []
        if len(fields) != width:
            expected = "two sites and a coupling" if width == 3 else "a site and its field"
            hint = "" if numbers else ". If that line is a title, start it with #"
            raise InputError(
                f"{path}, line {line_number}: expected {expected}, as in {example!r}, not {line.strip()[:60]!r}{hint}"
            )
    rows = np.array(numbers).reshape(-1, 1 + width)
    line_numbers, sites, values = rows[:, 0].astype(int), rows[:, 1:-1], rows[:, -1]
    rule = "a bond joins two different sites," if width == 3 else "sites are"
    is_invalid = ((sites != np.rint(sites)) | (sites < 0) | (sites >= site_limit)).any(1) | (np.diff(sites) == 0).any(1)
    for line in line_numbers[is_invalid][:1]:
        raise InputError(f"{path}, line {line}: {rule} numbered from 0 to {site_limit - 1}")
    for line in line_numbers[~np.isfinite(values)][:1]:
        raise InputError(f"{path}, line {line}: the {'coupling' if width == 3 else 'field'} is not finite")
    return line_numbers, np.sort(sites).astype(int), values


def _find_duplicates(keys: Array) -> Array:
    """Find the indices of the `keys` that repeat an earlier key."""
    return np.delete(np.arange(len(keys)), np.unique(keys, return_index=True)[1])


@lru_cache(maxsize=1)  # the driver, the server and each thread of walkers read the same file
def read_bonds(
    text: str, path: str, site_count: int | None, max_sites: int = MAX_SITES, key: str = "model.shape"
) -> Bonds:
    """Parse lines of `i j J`. `key` is the config key that sets `site_count`, for error messages."""
    lines, pairs, strengths = _read_entries(text, path, site_count or max_sites, "0 1 -0.5")
    if not len(pairs):
        raise InputError(f"{path} contains no bonds; each line needs two sites and a coupling")
    for row in _find_duplicates(pairs @ [max_sites, 1])[:1]:
        first, second = pairs[row]
        raise InputError(
            f"{path}, line {lines[row]}: sites {first} and {second} are already joined; list each bond once"
        )
    if site_count is None and pairs.min() > 0:
        raise InputError(f"{path}: no bond has site 0. Sites count from 0; if site 0 is uncoupled, set {key} too")
    return Bonds(site_count or int(pairs.max()) + 1, pairs, strengths)


def read_fields(text: str, path: str, site_count: int | None, max_sites: int) -> Array:
    """Parse lines of `i b` into each site's field. An unlisted site has a field of zero."""
    lines, indices, values = _read_entries(text, path, site_count or max_sites, "0 -0.5")
    if not len(indices):
        raise InputError(f"{path} contains no fields; each line needs a site and its field")
    for row in _find_duplicates(indices[:, 0])[:1]:
        raise InputError(f"{path}, line {lines[row]}: site {indices[row, 0]} already has a field")
    if site_count is None and indices.min() > 0:
        raise InputError(f"{path}: site 0 has no field. Sites count from 0; if its field is zero, set model.size too")
    return np.bincount(indices[:, 0], values, site_count or 0)
