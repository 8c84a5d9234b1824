from itertools import count

import pytest

from phifit.engine.pool import ProgramPool


@pytest.fixture
def pool():
    """A pool whose programs pass their serial number to a callback."""
    serial_numbers = count()

    def create_program():
        serial_number = next(serial_numbers)
        return lambda callback: callback(serial_number)

    return ProgramPool(create_program)


def test_idle_program_is_reused(pool):
    assert [pool.run(int), pool.run(int)] == [0, 0]


def test_overlapping_calls_use_distinct_programs(pool):
    assert pool.run(lambda outer: (outer, pool.run(int))) == (0, 1)


def test_program_that_raises_is_discarded(pool):
    with pytest.raises(ZeroDivisionError):
        pool.run(lambda serial_number: 1 / serial_number)
    assert pool.run(int) == 1
