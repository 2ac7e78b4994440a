from contextlib import ExitStack, closing
from itertools import count

import pytest
from machines import Machine


@pytest.fixture
def boot_machine(tmp_path):
    """Return a function that boots one more machine on the test's network."""
    counter, machines = count(1), []
    with ExitStack() as stack:

        def create_machine():
            machines.append(stack.enter_context(closing(Machine(tmp_path, next(counter), *machines[:1]))))
            return machines[-1]

        yield create_machine


@pytest.fixture
def machine(boot_machine):
    return boot_machine()
