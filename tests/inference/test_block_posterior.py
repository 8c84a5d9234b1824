"""The covariance of parameters by group."""

import numpy as np
import pytest
from scipy import sparse

from phifit.inference.block_posterior import BlockCovariance
from phifit.solvers.block_arrow import BlockArrowInverse


@pytest.mark.parametrize("common_count", [0, 3])
def test_sandwich_gives_the_variances_of_the_dense_formula(common_count):
    rng = np.random.default_rng(0)
    block_indexes = np.arange(8).reshape(4, 2)
    jacobian = rng.normal(size=(40, 8 + common_count))
    jacobian[:, :8] *= np.arange(40)[:, None] // 10 == np.arange(8) // 2
    precision = jacobian.T @ jacobian
    excess = jacobian.T @ (rng.uniform(-0.9, 3, (40, 1)) * jacobian)
    covariance = BlockCovariance.from_inverse(BlockArrowInverse.from_matrix(sparse.coo_array(precision), block_indexes))
    actual = covariance.apply_sandwich(sparse.csr_array(excess), 1.5).compute_variances(sparse.csr_array(jacobian))
    inverse = np.linalg.inv(precision)
    assert actual == pytest.approx(1.5 * np.diag(jacobian @ inverse @ (precision + excess) @ inverse @ jacobian.T))
