import numpy as np
import pytest

import phifit as pf
from tests.support import assert_close


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
def test_chunked_fit_on_gpu_matches_cpu(solver, make_memmap, cuda, rng):
    X = rng.normal(size=(3001, 3))
    y = np.sin(X[:, 0]) + X[:, 1]
    model = pf.Regressor(pf.MLP([4], "tanh"), solver=solver, l2=0.1, max_iter=3, dtype="float64", n_jobs=2)
    expected, actual = (
        model.set_params(device=device).fit(make_memmap(X), make_memmap(y)).predict(X) for device in ("cpu", cuda)
    )
    assert model.report_.executor == cuda
    assert_close(actual, expected, 1e-8)
