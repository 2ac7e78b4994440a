"""A mistyped first row of a data file is an error, and a title is skipped."""

import pytest

from raysample.errors import InputError
from raysample.formats.bonds import read_bonds, read_fields
from raysample.formats.patterns import read_patterns


@pytest.mark.parametrize("header", ["", "i j J\n"])
@pytest.mark.parametrize(
    "row", ["O 1 -0.5", "O l -0.5", "O1 -0.5", "nan 1 2e-3", "(0 1 -0.5)", "x,1,1", "O;1;0,5", "None 1 1", "? 1 1"]
)
def test_mistyped_first_bond_is_rejected(header, row):
    with pytest.raises(InputError, match=f"line {1 + bool(header)}: "):
        read_bonds(f"{header}{row}\n0 2 1\n1 2 1", "bonds.txt", None)


@pytest.mark.parametrize(
    "title", ["i j J", "I, J, J_ij", "Spin glass 16", "L = 16", "Lattice 16 16", "s0 s1 J", "===="]
)
def test_title_before_bonds_is_skipped(title):
    assert read_bonds(f"{title}\n0 1 -0.5", "bonds.txt", None).strengths.tolist() == [-0.5]


def test_first_bond_may_start_with_signed_fraction():
    assert read_bonds("weight i j\n-.5 0 1\n2 1 2", "bonds.txt", None).strengths.tolist() == [-0.5, 2]


def test_mistyped_first_field_is_rejected():
    with pytest.raises(InputError, match=r"line 1: expected a site and its field.*start it with #"):
        read_fields("O -0.5\n1 2", "fields.txt", 2, 100)


@pytest.mark.parametrize("text", ["O110\n0101", "l0O1\n0101", "+x-+\n++--", "–++-\n++--", "O 1\n1 0"])
def test_mistyped_first_pattern_is_rejected(text):
    with pytest.raises(InputError, match="line 1: a spin is"):
        read_patterns(text, "patterns.txt")
