"""One stream of random numbers for each walker: xoshiro128++ (Blackman and Vigna)."""

from collections.abc import Sequence

import numpy as np

from raysample.arrays import Array
from raysample.lanes.program import Local, PerWalker, each, parallel
from raysample.lanes.values import Kind, Value, log_normal, parameter, sqrt_normal

_THREEFRY_ROTATIONS, _THREEFRY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def seed_streams(walker_count: int, key: Sequence[int]) -> Array:
    """Return initial generator states that are independent between walkers, and between keys."""
    words = np.random.SeedSequence(key[0], spawn_key=key[1:]).generate_state(4 * walker_count)
    return words.view(np.int32).reshape(walker_count, 4)


def _rotate_left(word: Value, bit_count: int) -> Value:
    return (word << bit_count) | (word >> (32 - bit_count))


def _to_uniform(word: Value) -> Value:
    return Value("unsigned", Kind.REAL, (word,)) * 2.0**-32 + 2.0**-33


def _convert_to_symmetric(word: Value) -> Value:
    return (word | 1).cast_to(Kind.REAL) * 2.0**-31


def _convert_to_exponential(word: Value) -> Value:
    """Use `abs` instead of negation, because a GPU's logarithm of a number just below 1 may be positive."""
    return abs(log_normal(_to_uniform(word)))


def _convert_to_normal_pair(first_word: Value, second_word: Value) -> tuple[Value, Value]:
    radius, half_turns = sqrt_normal(2.0 * _convert_to_exponential(first_word)), _convert_to_symmetric(second_word)
    sine, cosine = (Value("sin_half_turns", Kind.REAL, (angle,)) for angle in (half_turns, half_turns + 0.5))
    return radius * cosine, radius * sine


def hash_counter(key: tuple[Value, Value], counter: Value) -> tuple[Value, Value]:
    """Return 64 random bits for each `counter`: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw)."""
    key_words = (*key, key[0] ^ key[1] ^ _THREEFRY_PARITY)
    first, second = key[0] + counter, key[1]
    for injection in range(1, 6):
        for bit_count in _THREEFRY_ROTATIONS[(injection - 1) % 2]:
            first += second
            second = _rotate_left(second, bit_count) ^ first
        first, second = first + key_words[injection % 3], second + key_words[(injection + 1) % 3] + injection
    return first, second


class RandomStreams:
    BUFFER_NAME = "streams"

    def __init__(self) -> None:
        self._state = PerWalker(self.BUFFER_NAME, 4, Kind.INT)

    def draw_word(self) -> Value:
        """Draw 32 random bits."""
        a, b, c, d = self._state
        result = _rotate_left(a + d, 7) + a
        c, d = c ^ a, d ^ b
        for index, word in enumerate((a ^ d, b ^ c, c ^ (b << 9), _rotate_left(d, 11))):
            self._state[index] = word
        return result

    def draw_uniform(self) -> Value:
        """Draw uniformly from (0, 1]. Near zero, all 32 bits are significant, which resolves small probabilities."""
        return _to_uniform(self.draw_word())

    def draw_symmetric(self) -> Value:
        """Draw uniformly from [-1, 1], with x and -x equally likely."""
        return _convert_to_symmetric(self.draw_word())

    def draw_exponential(self) -> Value:
        return _convert_to_exponential(self.draw_word())

    def draw_integer(self, count: Value | int) -> Value:
        """Draw an integer from 0 to count - 1. The probabilities are equal to a relative error of count / 2**23."""
        return ((self.draw_word() >> 9).cast_to(Kind.REAL) * (count * 2.0**-23)).cast_to(Kind.INT)

    def draw_normal_pair(self) -> tuple[Value, Value]:
        return _convert_to_normal_pair(self.draw_word(), self.draw_word())

    def fill_normals_in_parallel(self, noise: Local) -> None:
        """Fill `noise`, except the last element of an odd length. Each pair is an independent hash of one drawn key."""
        key = Local.from_value(self.draw_word(), Kind.INT).value, Local.from_value(self.draw_word(), Kind.INT).value
        for pair in parallel(parameter(len(noise) // 2, Kind.INT)):
            noise[2 * pair], noise[2 * pair + 1] = _convert_to_normal_pair(*hash_counter(key, pair))

    def draw_normals(self, count: int) -> Local:
        pair_count = (count + 1) // 2
        noise = Local(2 * pair_count)
        for pair in each(pair_count):
            noise[2 * pair], noise[2 * pair + 1] = self.draw_normal_pair()
        return noise
