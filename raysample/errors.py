"""The errors that are reported to users as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class RaysampleError(Exception):
    exit_status = 1


class InputError(RaysampleError, ValueError):
    """The config, a file or an argument is invalid."""

    exit_status = 2


class RunError(RaysampleError):
    """A run failed and cannot continue."""


class StoreError(RunError):
    """A run's store could not be read or written."""


class Interrupted(KeyboardInterrupt):
    """A signal ended a run, after its checkpoint. Like Ctrl-C, it also ends a script's loop over runs."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Format the end of a message about an unknown `word`: the closest match, or else the first 24 `choices`."""
    choice_list = list(choices)
    by_lower_case = {choice.lower(): choice for choice in choice_list}
    if matches := get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[matches[0]]!r}?"
    return f"Known: {', '.join(choice_list[:24]) or 'none'}{', ...' if len(choice_list) > 24 else '.'}"
