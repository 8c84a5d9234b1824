import numpy as np
import pytest

import phifit as pf
from phifit.features.parameter_table import ParameterGroup

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def fit_table(features, rng, **options):
    X = rng.uniform(1, 2, (40, 2))
    model = pf.Regressor(features, l2=0.1, max_iter=2, **options).fit(X, X.sum(axis=1))
    return model.model_.ensemble.primary_member.network.parameter_table


def test_blocks_have_names_groups_and_consecutive_slices(rng):
    table = fit_table(pf.MLP([3]), rng)
    assert [(block.name, block.group, block.span) for block in table.blocks] == [
        ("weight", ParameterGroup.NETWORK, slice(0, 6)),
        ("bias", ParameterGroup.NETWORK, slice(6, 9)),
        ("weight", ParameterGroup.READOUT, slice(9, 12)),
        ("bias", ParameterGroup.READOUT, slice(12, 13)),
    ]
    assert table.readout_blocks == table.blocks[2:]
    assert table.size == 13


def test_fixed_block_is_listed_but_excluded_from_theta(rng):
    rate = pf.Param(1.0, lower=0.5, upper=3.0)
    curve = pf.Function(lambda x, gain, rate: gain * x[:, 0] ** rate, gain=pf.Param(2.0, fixed=True), rate=rate)
    table = fit_table(curve, rng, readout=False)
    gain_block, rate_block = table.blocks
    assert (gain_block.name, gain_block.is_fixed, gain_block.span) == ("gain", True, slice(0, 0))
    assert (rate_block.name, rate_block.is_fixed, rate_block.span) == ("rate", False, slice(0, 1))
    assert (rate_block.lower, rate_block.upper) == (0.5, 3.0)
    assert table.free_blocks == [rate_block]


def test_layer_used_twice_has_one_block(rng):
    shared = pf.Linear(2)
    table = fit_table(shared >> pf.Tanh() >> shared, rng)
    assert len(table.blocks) - len(table.readout_blocks) == 1


@pytest.mark.parametrize(
    ("features", "readout", "is_network", "has_formula"),
    [
        (pf.Spline(4), True, False, False),
        (pf.Spline(4, trainable=True), True, True, False),
        (pf.Fourier(3.0, trainable=True), True, False, True),
        (pf.Function(lambda x, rate: np.exp(rate * x), rate=0.5), True, False, True),
        (pf.Dense(1), False, True, False),
    ],
)
def test_groups_classify_the_model(features, readout, is_network, has_formula, rng):
    table = fit_table(features, rng, readout=readout)
    assert (table.is_network, table.has_formula) == (is_network, has_formula)
    assert len(table.readout_blocks) == (2 if readout else 0)
