"""The generator for a seed equals NumPy's."""

import pickle

import numpy as np
import pytest

from phifit.features.seeding import create_generator


@pytest.mark.parametrize("seed", [0, 7, 2**70])
def test_generator_and_its_children_equal_those_of_numpy(seed):
    def draw_values(rng):
        children = [*rng.spawn(2), *pickle.loads(pickle.dumps(rng)).spawn(1)]
        return [generator.random() for generator in (rng, *children)]

    expected = draw_values(np.random.default_rng(seed))
    assert [draw_values(create_generator(seed)) for _ in range(2)] == [expected, expected]
