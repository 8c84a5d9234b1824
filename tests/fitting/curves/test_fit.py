"""`fit_curves`, against SciPy and known parameters."""

import math
import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from sklearn.exceptions import ConvergenceWarning

import phifit as pf
from phifit.fitting.curves import losses, task

T = np.linspace(0, 4, 24)


def evaluate_decay(t, a, k, c):
    return a * np.exp(-k * t) + c


DECAY = pf.Function(evaluate_decay, a=5, k=1.5, c=2)


def simulate_decays(rng, shape, noise_std=0.1):
    a, k, c = (value * rng.uniform(0.7, 1.3, (*shape, 1)) for value in (5, 1.5, 2))
    return rng.normal(evaluate_decay(T, a, k, c), noise_std)


def stack_values(values_by_name):
    return np.stack(list(values_by_name.values()), axis=-1)


def assert_matches_curve_fit(fits, function, x, Y, start, sigma=None, **options):
    for index, y in enumerate(Y):
        is_observed = np.isfinite(y)
        if sigma is not None:
            options |= {"sigma": np.broadcast_to(sigma, Y.shape)[index, is_observed], "absolute_sigma": True}
        values, covariance = optimize.curve_fit(function, x[is_observed], y[is_observed], start, **options)
        stderr = np.sqrt(covariance.diagonal())
        assert np.abs((stack_values(fits.params)[index] - values) / stderr).max() < 5e-3
        np.testing.assert_allclose(stack_values(fits.stderr)[index], stderr, rtol=2e-3)
    assert fits.converged.all()


def assert_equal_fits(actual, expected):
    for name in ("params", "stderr"):
        np.testing.assert_array_equal(stack_values(getattr(actual, name)), stack_values(getattr(expected, name)))
    np.testing.assert_array_equal(actual.converged, expected.converged)


@pytest.mark.parametrize("sigma_shape", [None, (), (24,), (20, 1), (20, 24)], ids=str)
def test_matches_curve_fit_with_missing_points_and_sigma(sigma_shape, rng):
    Y = np.where(rng.random((20, 24)) < 0.15, np.nan, simulate_decays(rng, (20,)))
    sigma = None if sigma_shape is None else rng.uniform(0.05, 0.2, sigma_shape)
    assert_matches_curve_fit(pf.fit_curves(DECAY, T, Y, sigma=sigma), evaluate_decay, T, Y, [5, 1.5, 2], sigma)


def test_bounds(rng):
    Y = simulate_decays(rng, (20,))
    fits = pf.fit_curves(pf.Function(evaluate_decay, a=pf.Param(5, upper=5), k=pf.Param(2, lower=1.5), c=2), T, Y)
    bounds = [-np.inf, 1.5, -np.inf], [5, np.inf, np.inf]
    assert_matches_curve_fit(fits, evaluate_decay, T, Y, [4.9, 2, 2], bounds=bounds)
    assert (fits.params["a"] == 5).any()
    assert (fits.params["k"] == 1.5).any()


def test_fixed_parameter_is_shared_or_given_by_curve(rng):
    Y = simulate_decays(rng, (5,))
    curve = pf.Function(evaluate_decay, a=5, k=1.5, c=pf.Param(2, fixed=True))
    offsets = rng.uniform(1.8, 2.2, 5)
    for initial_params, expected_offsets in [(None, np.full(5, 2.0)), ({"c": offsets}, offsets)]:
        fits = pf.fit_curves(curve, T, Y, initial_params=initial_params)
        assert fits.params["c"].tolist() == expected_offsets.tolist()
        assert not fits.stderr["c"].any()
        del fits.params["c"], fits.stderr["c"]
        assert_matches_curve_fit(fits, lambda t, a, k: a * np.exp(-k * t), T, Y - expected_offsets[:, None], [5, 1.5])


def test_initial_values_by_curve_select_the_local_optimum():
    frequencies = np.array([2.0, 7.0, 12.0, 1.1])
    curve = pf.Function(lambda t, omega: np.sin(omega * t), omega=1)
    fits = pf.fit_curves(curve, T, np.sin(np.outer(frequencies, T)), initial_params={"omega": [2.2, 6.8, 12.1, np.nan]})
    np.testing.assert_allclose(fits.params["omega"], frequencies, rtol=1e-12)


def test_failed_curves_are_marked_and_change_no_other(rng):
    Y = simulate_decays(rng, (40,))
    expected = pf.fit_curves(DECAY, T, Y[4:])
    Y[0] = np.nan
    Y[1, 2:] = np.nan
    Y[2, 5] = np.inf
    Y[3] = 1e200
    with pytest.warns(ConvergenceWarning, match="2 of 40 curves did not converge: 2 have an invalid value"):
        fits = pf.fit_curves(DECAY, T, Y)
    assert fits.converged.tolist() == [False] * 4 + [True] * 36
    assert np.isnan([fits.params["k"][:4], fits.stderr["k"][:4], fits.predict(T)[:4, 0]]).all()
    np.testing.assert_array_equal(stack_values(fits.params)[4:], stack_values(expected.params))


def test_unidentifiable_parameters_have_infinite_errors(rng):
    Y = simulate_decays(rng, (3,))
    fits = pf.fit_curves(pf.Function(lambda t, a, b, k, c: a * b * np.exp(-k * t) + c, a=2, b=3, k=1, c=1), T, Y)
    assert np.isinf([fits.stderr["a"], fits.stderr["b"]]).all()
    np.testing.assert_allclose(fits.stderr["k"], pf.fit_curves(DECAY, T, Y).stderr["k"], rtol=0.03)


def test_constant_curve_leaves_a_parameter_uncertain():
    fits = pf.fit_curves(DECAY, T, np.outer([1, 255], np.ones(24)))
    assert (stack_values(fits.stderr).max(axis=1) > 0.1).all()


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-9, 1e-15), (1e9, 1e20)])
def test_units_change_nothing(x_unit, y_unit, rng):
    Y = simulate_decays(rng, (10,))
    expected = pf.fit_curves(pf.Function(evaluate_decay, a=5, k=1, c=0), T, Y)
    fits = pf.fit_curves(pf.Function(evaluate_decay, a=5 * y_unit, k=1 / x_unit, c=0), T * x_unit, Y * y_unit)
    for name in ("params", "stderr"):
        actual = stack_values(getattr(fits, name)) / [y_unit, 1 / x_unit, y_unit]
        np.testing.assert_allclose(actual, stack_values(getattr(expected, name)), rtol=1e-9)


def measure_coverage(fits, name, true_value):
    return np.mean(np.abs(fits.params[name] - true_value) < 1.96 * fits.stderr[name])


def test_poisson_loss_maximizes_the_likelihood_and_covers(rng):
    Y = rng.poisson(evaluate_decay(T, 40, 1.5, 2), (2000, 24)).astype(np.uint16)
    fits = pf.fit_curves(pf.Function(evaluate_decay, a=30, k=1, c=pf.Param(1, lower=0)), T, Y, loss="poisson")

    def compute_loss(values):
        mean = evaluate_decay(T, *values)
        return np.sum(mean - Y[0] * np.log(mean))

    expected = optimize.minimize(compute_loss, [40, 1.5, 2], method="Nelder-Mead", options={"xatol": 1e-7}).x
    np.testing.assert_allclose(stack_values(fits.params)[0], expected, rtol=1e-4)
    assert fits.converged.all()
    assert 0.935 < measure_coverage(fits, "k", 1.5) < 0.965


@pytest.mark.parametrize("sigma", [None, 0.1])
def test_huber_loss_resists_outliers_and_covers(sigma, rng):
    Y = rng.normal(evaluate_decay(T, 5, 1.5, 2), 0.1, (1000, 24))
    Y[np.arange(1000), rng.integers(3, 23, 1000)] += rng.choice([-300, 300], 1000)
    Y[::2, -1] = np.nan
    fits = pf.fit_curves(pf.Function(evaluate_decay, a=3, k=1, c=1), T, Y, sigma=sigma, loss="huber")
    assert fits.converged.all()
    assert np.std(fits.params["k"]) < 0.07
    assert 0.91 < measure_coverage(fits, "k", 1.5) < 0.97
    threshold = 1.345 * (sigma or fits.residual_std[1])
    expected = optimize.least_squares(
        lambda p: evaluate_decay(T, *p) - Y[1], [5, 1.5, 2], loss="huber", f_scale=threshold
    )
    np.testing.assert_allclose(stack_values(fits.params)[1], expected.x, rtol=2e-3)


def test_named_inputs_vector_parameters_and_frames(rng):
    x = pd.DataFrame(rng.normal(size=(15, 2)), columns=["u", "v"])
    slopes = rng.normal(size=(3, 2))
    Y = pd.DataFrame(slopes @ x.to_numpy().T + 4 * x["u"].to_numpy() ** 2, index=["A1", "A2", "B1"])
    fits = pf.fit_curves(pf.Function(lambda x, w, b: x @ w + b * x["u"][:, 0] ** 2, w=np.ones(2), b=1), x, Y)
    np.testing.assert_allclose(fits.params["w"], slopes, atol=1e-12)
    np.testing.assert_allclose(fits.predict(x[["v", "u"]][:4]), Y.iloc[:, :4], atol=1e-12)
    frame = fits.to_frame()
    assert list(frame)[:3] == ["w[0]", "w[0]_stderr", "w[1]"]
    assert frame.loc["B1", "w[1]"] == fits.params["w"][2, 1]


def test_one_curve_and_an_image_keep_their_shapes(rng):
    Y = simulate_decays(rng, (3, 4))
    image = pf.fit_curves(DECAY, T, Y)
    single = pf.fit_curves(DECAY, T, Y[2, 1])
    assert image.predict(T[:5]).shape == (3, 4, 5)
    assert single.predict(T[:5]).shape == (5,)
    assert single.params["k"] == image.params["k"][2, 1] == image.to_frame().loc[(2, 1), "k"]
    assert single.to_frame()["converged"].tolist() == [True]


def test_blocks_threads_memory_maps_and_dask_give_equal_results(rng, tmp_path, monkeypatch):
    Y = simulate_decays(rng, (7, 30)).astype(np.float32)
    arguments = {"sigma": rng.uniform(0.1, 0.2, (7, 1, 24)), "initial_params": {"k": rng.uniform(1, 2, (7, 30))}}
    expected = pf.fit_curves(DECAY, T, Y, n_jobs=1, **arguments)
    np.save(tmp_path / "frames.npy", np.ascontiguousarray(np.moveaxis(Y, -1, 0)))
    monkeypatch.setitem(task._BLOCK_ENTRY_COUNTS, "cpu", 1000)
    memory_map = np.moveaxis(np.load(tmp_path / "frames.npy", mmap_mode="r"), 0, -1)
    for source in (memory_map, da.from_array(Y, (3, 11, 24)), da.from_array(Y, (7, 30, 1))):
        assert_equal_fits(pf.fit_curves(DECAY, T, source, n_jobs=2, **arguments), expected)


def test_masked_entries_are_missing(rng):
    Y = np.ma.masked_array(simulate_decays(rng, (5,)), rng.random((5, 24)) < 0.2)
    assert_equal_fits(pf.fit_curves(DECAY, T, Y), pf.fit_curves(DECAY, T, Y.filled(np.nan)))


def test_memory_beyond_the_result_is_bounded(rng):
    y = simulate_decays(rng, ())
    pf.fit_curves(DECAY, T, np.broadcast_to(y, (2000, 24)))
    tracemalloc.start()
    try:
        fits = pf.fit_curves(DECAY, T, np.broadcast_to(y, (300, 1000, 24)), n_jobs=1)
        result_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert fits.converged.all()
    assert peak_bytes - result_bytes < 8e6  # a copy of Y would take 58 MB


def test_untraced_formula_is_fitted_by_finite_differences(rng):
    def evaluate_blurred_decay(t, a, k):
        return np.convolve(a * np.exp(-math.sqrt(k) * np.ravel(t)), [0.5, 0.3, 0.2])[: len(t)]

    Y = rng.normal(evaluate_blurred_decay(T, 5, 2), 0.05, (4, 24))
    fits = pf.fit_curves(pf.Function(evaluate_blurred_decay, a=3, k=1), T, Y)
    assert_matches_curve_fit(fits, evaluate_blurred_decay, T, Y, [3, 1])
    np.testing.assert_allclose(fits.predict(T)[1], evaluate_blurred_decay(T, *stack_values(fits.params)[1]))


def test_gpu_matches_cpu(cuda, rng, monkeypatch):
    monkeypatch.setattr(losses, "_MAX_GPU_ITER", 6)
    Y = rng.poisson(evaluate_decay(T, 80, 1.5, 9), (50, 24)).astype(float)
    Y[3, 4] = Y[7] = np.nan
    curve = pf.Function(evaluate_decay, a=50, k=pf.Param(1, upper=1.5), c=5)
    actual, expected = (pf.fit_curves(curve, T, Y, loss="poisson", device=device) for device in (cuda, "cpu"))
    assert actual.n_iter[actual.converged].min() <= 6 < actual.n_iter.max()
    for name in ("params", "stderr"):
        np.testing.assert_allclose(*(stack_values(getattr(x, name)) for x in (actual, expected)), rtol=1e-7)


def test_progress_bar_counts_curves(rng, capsys):
    Y = simulate_decays(rng, (12,))
    for source in (Y, da.from_array(Y, (5, 24))):
        pf.fit_curves(DECAY, T, source, verbose=True)
        assert "12/12" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"Y": np.ones((24, 3))}, r"shape \(\.\.\., 24\).*got \(24, 3\)"),
        ({"Y": np.ones((0, 24))}, "at least one curve"),
        ({"Y": [[1.0] * 24, [1.0]]}, "Y must be a rectangular array"),
        ({"Y": np.ones((3, 24), complex)}, "Complex data"),
        ({"Y": pd.DataFrame(np.full((3, 24), 1j))}, "Complex data"),
        ({"sigma": np.ones(3)}, r"sigma must broadcast to the shape \(24,\)"),
        ({"sigma": np.zeros((3, 24))}, "sigma must be positive"),
        ({"sigma": 1, "loss": "poisson"}, "sigma must be None"),
        ({"loss": "quantile"}, "loss must be one of"),
        ({"initial_params": {"rate": 1}}, r"unknown names \['rate'\]"),
        ({"initial_params": {"k": np.ones(4)}}, r"initial_params\['k'\] must broadcast"),
        ({"device": "gpu"}, "device must be one of"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"x": np.r_[np.nan, T[1:]]}, "missing"),
        ({"curve": DECAY >> pf.Dense(1)}, "only the parameters of pf.Function"),
        ({"curve": pf.Function(lambda t, a: np.hstack([a * t, t]), a=1)}, "one value for each point"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match=message):
        pf.fit_curves(**{"curve": DECAY, "x": T, "Y": np.ones((3, 24))} | arguments)


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_zero_sigma_fails_only_its_curve(loss, rng):
    Y = simulate_decays(rng, (6,))
    sigma = np.full(Y.shape, 0.1)
    expected = pf.fit_curves(DECAY, T, Y[2:], sigma=sigma[2:], loss=loss)
    sigma[0] = 0
    sigma[1, 3] = 0
    with pytest.warns(ConvergenceWarning, match="2 of 6 curves.*a sigma that is not positive"):
        fits = pf.fit_curves(DECAY, T, Y, sigma=sigma, loss=loss)
    assert np.isnan(fits.params["k"][:2]).all()
    np.testing.assert_array_equal(fits.params["k"][2:], expected.params["k"])


def test_grid_of_points_is_refused():
    plane = pf.Function(lambda x, a, b: a * x[:, 0] + b * x[:, 1])
    with pytest.raises(ValueError, match=r"got \(2, 5, 5\). For images, flatten the pixels"):
        pf.fit_curves(plane, np.indices((5, 5)), np.ones((3, 5, 5)))


def test_predict_rejects_points_that_change_a_coupled_curve(rng):
    curve = pf.Function(lambda t, a, k, c: evaluate_decay(t - t.min(), a, k, c), a=5, k=1.5, c=2)
    Y = simulate_decays(rng, (3,))
    Y[0] = np.nan
    with warnings.catch_warnings(action="ignore"):
        fits = pf.fit_curves(curve, T + 1000, Y)
    expected = evaluate_decay(T[:5], *(values[:, None] for values in fits.params.values()))
    np.testing.assert_allclose(fits.predict(T[:5] + 1000), expected)
    with pytest.raises(ValueError, match="depends on the other rows"):
        fits.predict(T[5:] + 1000)


def test_labels_in_another_order_are_rejected(rng):
    Y = pd.DataFrame(simulate_decays(rng, (3,)), ["A", "B", "C"], T)
    sigma = 0.02 * Y
    offsets = pd.Series([1.9, 2.0, 2.1], Y.index)
    assert_equal_fits(
        pf.fit_curves(DECAY, T, Y, sigma=sigma, initial_params={"c": offsets}),
        pf.fit_curves(DECAY, T, Y.to_numpy(), sigma=sigma.to_numpy(), initial_params={"c": offsets.to_numpy()}),
    )
    reordered_sigmas = [sigma.iloc[::-1], sigma.iloc[:, ::-1], sigma.mean().iloc[::-1]]
    for options in [{"initial_params": {"c": offsets.iloc[::-1]}}, *({"sigma": value} for value in reordered_sigmas)]:
        with pytest.raises(ValueError, match="labels of Y in a different order"):
            pf.fit_curves(DECAY, T, Y, **options)


def test_labels_of_x_and_of_a_sigma_by_curve_are_checked(rng):
    Y = pd.DataFrame(simulate_decays(rng, (len(T),)), columns=T)
    x = pd.Series(T, T)
    assert_equal_fits(pf.fit_curves(DECAY, x, Y), pf.fit_curves(DECAY, T, Y))
    with pytest.raises(ValueError, match="x has the labels of Y in a different order"):
        pf.fit_curves(DECAY, x.iloc[::-1], Y)
    with pytest.raises(ValueError, match="sigma has the labels of the curves"):
        pf.fit_curves(DECAY, x, Y, sigma=Y.std(axis=1))


def test_list_of_masked_arrays_keeps_the_masks(rng):
    Y = simulate_decays(rng, (3,))
    Y[:, 2] = -999
    masked = np.ma.masked_equal(Y, -999)
    assert_equal_fits(pf.fit_curves(DECAY, T, list(masked)), pf.fit_curves(DECAY, T, masked.filled(np.nan)))
    assert_equal_fits(pf.fit_curves(DECAY, T, [list(masked)]), pf.fit_curves(DECAY, T, masked.filled(np.nan)[None]))


def test_impedance_is_fitted_as_concatenated_parts():
    def evaluate_impedance(x, r, c):
        z = r / (1 + 2j * np.pi * x["frequency"] * r * c)
        return np.where(x["is_imaginary"], z.imag, z.real)

    frequencies = np.geomspace(0.1, 1e3, 12)
    Z = 2 / (1 + 2j * np.pi * frequencies * 2 * np.array([[0.01], [0.03]]))
    x = pd.DataFrame({"frequency": np.tile(frequencies, 2), "is_imaginary": np.repeat([False, True], 12)})
    fits = pf.fit_curves(pf.Function(evaluate_impedance), x, np.concatenate([Z.real, Z.imag], axis=-1))
    np.testing.assert_allclose(stack_values(fits.params), [[2, 0.01], [2, 0.03]], 1e-6)
