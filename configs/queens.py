"""One queen in each row and column: s[row] is her column. Of the 40,320 boards, 92 have no attacks."""

from itertools import combinations

from raysample.maths import where


def start(random, sites):
    return random.permutation(sites)


def energy(s):
    return sum(abs(s[i] - s[j]) == j - i for i, j in combinations(range(len(s)), 2))


def attacks(s, row, column, other_row):
    """On a queen at (row, column), by all queens but those of two rows."""
    return sum(where((k == row) | (k == other_row), 0, abs(s[k] - column) == abs(k - row)) for k in range(len(s)))


def move(s, pick):
    """Swap the columns of two rows. Whether those two attack each other does not change."""
    i, j = pick(len(s)), pick(len(s))
    before = attacks(s, i, s[i], j) + attacks(s, j, s[j], i)
    after = attacks(s, i, s[j], j) + attacks(s, j, s[i], i)
    return [(i, s[j]), (j, s[i])], after - before
