"""Fits of differential equations, against fits of their closed forms."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import phifit as pf

TIMES = np.linspace(0.2, 10, 30)


def compute_rates(t, y, absorption, elimination):
    return [-absorption * y[0], absorption * y[0] - elimination * y[1]]


def compute_amount(x, absorption, elimination):
    return 10 * absorption / (absorption - elimination) * (np.exp(-elimination * x) - np.exp(-absorption * x))


def compute_growth_rate(t, y, growth):
    return y * growth(y)


def create_models(**params):
    params = {"absorption": 1.0, "elimination": 0.2} | params
    return pf.ODE(compute_rates, initial_state=[10, 0], observed=[1], **params), pf.Function(compute_amount, **params)


def fit_formula(features, X, y, **options):
    return pf.Regressor(features, readout=False, **options).fit(X, y)


@pytest.mark.parametrize("loss", ["squared", "huber", "gamma"])
def test_inference_matches_closed_form(loss, rng):
    y = compute_amount(TIMES, 1.5, 0.3) * rng.normal(1, 0.03, len(TIMES))
    actual, expected = (fit_formula(features, TIMES, y, loss=loss) for features in create_models())
    assert actual.params_ == pytest.approx(expected.params_, rel=1e-5)
    assert actual.stderr_ == pytest.approx(expected.stderr_, rel=1e-3)
    assert np.allclose(actual.predict_interval([1, 12]), expected.predict_interval([1, 12]), rtol=1e-3)
    assert np.allclose(actual.gradient([1, 12]), expected.gradient([1, 12]), rtol=1e-4)
    if loss == "squared":
        profiles = (list(model.profile_parameters(TIMES, y).values()) for model in (actual, expected))
        assert np.allclose(*profiles, rtol=1e-4)


@pytest.mark.parametrize("is_random", [False, True])
def test_parameters_by_group(is_random, rng):
    frame = pd.DataFrame({"subject": np.repeat(list("abcde"), len(TIMES)), "t": np.tile(TIMES, 5)})
    y = rng.normal(compute_amount(frame.t, 1.5, rng.normal(0.3, 0.05, 5).repeat(len(TIMES))), 0.05)
    models = create_models(elimination=pf.Param(0.2, by="subject", random=is_random))
    actual, expected = (fit_formula(features, frame, y) for features in models)
    assert actual.params_["elimination"] == pytest.approx(expected.params_["elimination"], rel=1e-4)
    assert actual.stderr_["elimination"] == pytest.approx(expected.stderr_["elimination"], rel=1e-3)


def test_predict_inverse_matches_closed_form(rng):
    y = rng.normal(3 * np.exp(-0.3 * TIMES), 0.02)
    models = pf.ODE(lambda t, y, k: -k * y, initial_state=[3], k=1), pf.Function(lambda x, k: 3 * np.exp(-k * x), k=1)
    assert np.allclose(*(fit_formula(features, TIMES, y).predict_inverse([1, 2]) for features in models), rtol=1e-4)


def test_fit_curves(rng):
    Y = rng.normal(compute_amount(TIMES, rng.uniform(1, 2, (40, 1)), 0.3), 0.05)
    Y[3, 5] = np.nan
    actual, expected = (pf.fit_curves(features, TIMES[::-1], Y[:, ::-1]) for features in create_models())
    assert actual.converged.all()
    assert np.allclose(actual.params["absorption"], expected.params["absorption"], rtol=1e-4)
    assert np.allclose(actual.stderr["absorption"], expected.stderr["absorption"], rtol=1e-3)


@pytest.mark.parametrize("initial_values", [{}, {"a": 3, "b": 0.01, "c": 0.2, "d": 0.1}])
def test_oscillator_converges_from_rough_or_no_initial_values(initial_values, rng):
    def compute_predator_prey_rates(t, y, a, b, c, d):
        return [(a - b * y[1]) * y[0], (d * y[0] - c) * y[1]]

    expected = {"a": 0.55, "b": 0.028, "c": 0.8, "d": 0.024}
    t = np.linspace(0, 80, 120)
    Y = rng.normal(pf.ODE(compute_predator_prey_rates, initial_state=[30, 4], **expected)(t), 1)
    model = fit_formula(pf.ODE(compute_predator_prey_rates, initial_state=[30, 4], **initial_values), t, Y)
    assert model.params_ == pytest.approx(expected, rel=0.03)


def test_divergence_rejects_a_trial_step_but_not_the_initial_values():
    t = np.linspace(0, 0.98, 20)
    model = fit_formula(pf.ODE(lambda t, y, a: a * y**2, initial_state=[1], a=0.1), t, 1 / (1 - t))
    assert model.params_["a"] == pytest.approx(1)
    with pytest.raises(ValueError, match=r"diverges.* t=(1|0\.999)"):
        model.predict([2.0])
    with pytest.raises(ValueError, match=r"diverges.* t=0\.25.*a=4"):
        fit_formula(pf.ODE(lambda t, y, a: a * y**2, initial_state=[1], a=4), t, 1 / (1 - t))


@pytest.mark.parametrize(
    "compute_drag", [lambda v: 0.4 * v * abs(v), lambda v: 0.4 * v], ids=["quadratic_drag", "linear_drag"]
)
def test_collapsed_network_term_is_restarted(compute_drag):
    def create_oscillator(drag):
        def compute_oscillator_rates(t, y, drag):
            return [y[1], np.cos(1.3 * t) - y[0] - drag(y[1])]

        return pf.ODE(compute_oscillator_rates, initial_state=[2, 0], observed=[0], drag=drag)

    t = np.linspace(0, 20, 60)
    expected = create_oscillator(pf.Function(compute_drag))(t)[:, 0]
    y = np.random.default_rng(319).normal(expected, 0.05)
    model = fit_formula(create_oscillator(pf.MLP([6]) >> pf.Dense(1)), t, y, random_state=319)
    assert any("second start" in note for note in model.report_.notes)
    assert np.std(model.predict(t) - expected) < 0.02  # a linear term leaves 0.057 of the quadratic drag's solution


def test_grey_box_converges_from_a_wrong_frequency():
    def create_oscillator(**params):
        def compute_oscillator_rates(t, y, stiffness, drag):
            return [y[1], np.cos(1.3 * t) - stiffness * y[0] - drag(y[1])]

        return pf.ODE(compute_oscillator_rates, initial_state=[2, 0], observed=[0], **params)

    t = np.linspace(0, 30, 150)
    y = np.random.default_rng(2).normal(
        create_oscillator(stiffness=1, drag=pf.Function(lambda v: 0.4 * v * abs(v)))(t), 0.02
    )
    model = fit_formula(create_oscillator(stiffness=2, drag=pf.MLP([6]) >> pf.Dense(1)), t, y, random_state=2)
    assert model.params_["stiffness"] == pytest.approx(1, abs=0.01)
    assert np.std(model.predict(t).ravel() - y.ravel()) < 0.022


@pytest.mark.parametrize("term", [pf.MLP([4]) >> pf.Dense(1), pf.Spline(6) >> pf.Dense(1)], ids=repr)
def test_unknown_term_of_an_ode(term, rng, tmp_path):
    t = np.linspace(0, 1000, 80)
    y = rng.normal(500 / (1 + 24 * np.exp(-0.008 * t)), 2)
    model = fit_formula(pf.ODE(compute_growth_rate, initial_state=[20], growth=term), t, y)
    levels = np.linspace(60, 450, 5)
    assert np.allclose(model.features_["growth"](levels).ravel(), 0.008 * (1 - levels / 500), atol=4e-4)
    pf.save(model, tmp_path / "model.phifit")
    for restored in (pf.load(tmp_path / "model.phifit"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(restored.predict(t), model.predict(t))
        assert np.allclose(restored.features_(t).ravel(), model.predict(t))


@pytest.mark.parametrize(
    ("rhs", "term", "observed"),
    [
        (lambda t, y, f: [(80 - y[0]) / f(y[0]), 0], lambda x: 300 + 10 * x, [0]),
        (lambda t, y, f: [(80 - y[0]) * np.exp(f(y[0])), 0], lambda x: -6 - x / 100, [0]),
        (lambda t, y, f: [y[1], -(y[0] + 3 * y[1]) / f(y[0])], lambda x: 2800 + 5 * x, [0]),
        (lambda t, y, f: [f(y[1]) * y[0], f(y[1]) * y[0]], lambda x: 1e-3 - x / 1e5, lambda y: 1.5 * y[0]),
    ],
    ids=["divisor", "exponent", "oscillating_divisor", "unobserved_input"],
)
def test_grey_box_starts_from_the_best_constant(rhs, term, observed, rng):
    t = np.linspace(0, 3000, 100)
    create_ode = partial(pf.ODE, rhs, initial_state=[20, 0], observed=observed)
    expected = create_ode(f=pf.Function(term))(t)[:, 0]
    model = fit_formula(create_ode(f=pf.Spline(4) >> pf.Dense(1)), t, rng.normal(expected, 0.1))
    assert np.abs(model.predict(t) - expected).max() < 0.15


@pytest.mark.parametrize(
    "formula", [lambda x, f: 1e-2 / f(x), lambda x, f: 1e5 / f(x), lambda x, f: 1e9 * np.exp(f(x))]
)
def test_nonlinear_term_of_a_function_starts_from_the_best_constant(formula, rng):
    x = np.linspace(20, 80, 100)
    expected = 1e5 / (1500 + 30 * x)
    function = pf.Function(formula, f=pf.Spline(4) >> pf.Dense(1))
    assert np.abs(fit_formula(function, x, rng.normal(expected, 0.1)).predict(x) - expected).max() < 0.15


def test_unknown_term_of_a_function(rng, tmp_path):
    X = rng.uniform([0, 100], [3, 300], (300, 2))
    y = rng.normal(np.exp(-0.7 * X[:, 0]) * 50 * np.sin(X[:, 1] / 50), 0.1)
    curve = pf.Function(lambda x, k, g: np.exp(-k * x[:, 0]) * g(x[:, 1]), k=1, g=pf.Spline(10) >> pf.Dense(1))
    model = fit_formula(curve, X, y)
    assert abs(model.params_["k"] - 0.7) < 3 * model.stderr_["k"] < 0.01
    pf.save(model, tmp_path / "model.phifit")
    loaded = pf.load(tmp_path / "model.phifit")
    assert np.allclose(loaded.features_["g"]([150, 250]).ravel(), 50 * np.sin([3, 5]), atol=0.3)
    assert np.allclose(loaded.features_(X).ravel(), model.predict(X))


@pytest.mark.parametrize("has_sigma", [False, True])
def test_missing_observations_match_a_fit_of_the_observed_values(has_sigma, rng):
    def compute_both(x, absorption, elimination):
        amount = compute_amount(x[:, 0], absorption, elimination)
        return np.where(x[:, 1], amount, 10 * np.exp(-absorption * x[:, 0]))

    t = np.linspace(0.1, 6, 200)
    stds = np.array([0.3, 0.03])
    ode = pf.ODE(compute_rates, initial_state=[10, 0], absorption=1.5, elimination=0.3)
    Y = np.where(rng.random((len(t), 2)) < 0.4, np.nan, rng.normal(ode(t), stds))
    rows, columns = np.nonzero(~np.isnan(Y))
    model = pf.Regressor(ode, readout=False).fit(t, Y, sigma=np.tile(stds, (len(t), 1)) if has_sigma else None)
    if not has_sigma:
        stds = np.sqrt(np.nanmean((Y - model.predict(t)) ** 2, axis=0))
    expected = pf.Regressor(pf.Function(compute_both, absorption=1.5, elimination=0.3), readout=False)
    expected.fit(np.c_[t[rows], columns], Y[rows, columns], sigma=stds[columns])
    tolerance = 1e-5 if has_sigma else 0.02
    assert model.params_ == pytest.approx(expected.params_, rel=tolerance / 20)
    assert model.stderr_ == pytest.approx(expected.stderr_, rel=tolerance)
    assert model.log_likelihood_ == pytest.approx(expected.log_likelihood_, abs=tolerance)
    assert model.edf_ == 2
    lower, upper = model.predict_interval(t[50:150], 0.9)
    assert np.allclose((upper - lower).mean(axis=0), 2 * 1.645 * stds, rtol=0.2)
    lower, upper = model.profile_parameters(t, Y, sigma=np.tile(stds, (len(t), 1)) if has_sigma else None)["absorption"]
    assert upper - lower == pytest.approx(2 * 1.96 * model.stderr_["absorption"], rel=0.03)


def test_reaction_order_is_fitted_past_depletion(rng):
    def compute_expected(x, k, n):
        return np.maximum(1 - (1 - n) * k * x, 0) ** (1 / (1 - n))

    y = rng.normal(compute_expected(TIMES, 0.3, 0.5), 0.01)
    ode = pf.ODE(lambda t, y, k, n: -k * y**n, initial_state=[1], k=0.2, n=1)
    model = pf.Regressor(ode, readout=False).fit(TIMES, y)
    expected = pf.Regressor(pf.Function(compute_expected, k=0.3, n=0.5), readout=False).fit(TIMES, y)
    assert model.params_ == pytest.approx(expected.params_, rel=1e-4)
    assert model.stderr_ == pytest.approx(expected.stderr_, rel=1e-3)


def test_a_sparse_target_has_its_own_noise_level(rng):
    ode = pf.ODE(compute_rates, initial_state=[10, 0], absorption=0.8, elimination=0.2)
    sigma = np.tile([0.3, 0.01], (len(TIMES), 1))
    Y = rng.normal(ode(TIMES), sigma)
    Y[np.arange(len(TIMES)) % 5 > 0, 0] = np.nan
    expected = pf.Regressor(ode, readout=False).fit(TIMES, Y, sigma=sigma)
    assert pf.Regressor(ode, readout=False).fit(TIMES, Y).stderr_ == pytest.approx(expected.stderr_, rel=0.4)


def test_a_subject_without_observations_gets_no_parameters():
    X = pd.DataFrame({"t": np.tile(TIMES, 3), "subject": np.repeat(list("abc"), len(TIMES))})
    y = np.where(X.subject == "c", np.nan, np.exp(-0.3 * X.t))
    model = fit_formula(pf.ODE(lambda t, y, k: -k * y, initial_state=[1], k=pf.Param(1, by="subject")), X, y)
    assert model.params_["k"] == pytest.approx({"a": 0.3, "b": 0.3})
    with pytest.raises(ValueError, match="training did not contain"):
        model.predict(X)


def test_sigma_may_be_nan_only_where_the_target_is_missing(rng):
    ode = pf.ODE(compute_rates, initial_state=[10, 0], absorption=0.8, elimination=0.2)
    sigma = rng.uniform(0.1, 0.3, (len(TIMES), 2))
    Y = rng.normal(ode(TIMES), sigma)
    Y[3] = Y[5, 0] = np.nan
    expected = pf.Regressor(ode, readout=False).fit(TIMES, Y, sigma=sigma)
    model = pf.Regressor(ode, readout=False).fit(TIMES, Y, sigma=sigma + 0 * Y)
    assert model.stderr_ == pytest.approx(expected.stderr_, rel=1e-5)
    sigma[5, 1] = np.nan
    with pytest.raises(ValueError, match="sigma contains NaN"):
        model.fit(TIMES, Y, sigma=sigma)


def create_infusion(**arguments):
    return pf.ODE(lambda t, y, inflow, k: inflow - k * y, initial_state=[0], **{"inflow": "rate", "k": 0.5} | arguments)


@pytest.mark.parametrize("subject_count", [1, 2])
def test_rejects_a_column_that_varies_in_time(subject_count, rng):
    X = pd.DataFrame({"t": np.tile(TIMES, subject_count), "subject": np.arange(subject_count).repeat(len(TIMES))})
    X = X.assign(rate=1.0 * ((X.t < 4) == X.subject)).sample(frac=1, random_state=0)
    y = rng.normal(size=len(X))
    message = r"'rate' has several values.*np\.interp.*constant_columns=\['rate'\]"
    with pytest.raises(ValueError, match=message):
        fit_formula(create_infusion(k=pf.Param(0.5, by="subject")), X, y)
    with pytest.raises(ValueError, match=message):
        fit_formula(create_infusion(), X[["t", "rate"]], y)
    with pytest.raises(ValueError, match=message):
        create_infusion()(X[["t", "rate"]])


def test_accepts_a_column_that_is_declared_or_constant_in_each_group():
    X = pd.DataFrame({"t": np.tile(TIMES, 2), "rate": np.repeat([1.0, 3], len(TIMES))})
    y = X.rate / 0.3 * (1 - np.exp(-0.3 * X.t))
    assert fit_formula(create_infusion(constant_columns=["rate"]), X, y).params_["k"] == pytest.approx(0.3)
    model = fit_formula(create_infusion(k=pf.Param(0.5, by="subject")), X.assign(subject=X.rate), y)
    assert model.params_["k"] == pytest.approx({1: 0.3, 3: 0.3})
    with pytest.raises(ValueError, match=r"constant_columns has \['dose'\]"):
        create_infusion(constant_columns=["dose"])


def test_predict_rejects_a_constant_column_that_varies_in_time(tmp_path):
    X = pd.DataFrame({"t": TIMES, "rate": 1.0})
    model = fit_formula(create_infusion(), X, (1 - np.exp(-0.3 * TIMES)) / 0.3)
    pf.save(model, tmp_path / "model.phi")
    for predict in (model.predict, model.predict_interval, pf.load(tmp_path / "model.phi").predict):
        with pytest.raises(ValueError, match=r"'rate' has several values.*separate call"):
            predict(X.assign(rate=1.0 * (TIMES < 4)))
    grid = pd.concat([X, X.assign(rate=2.0)])
    assert np.allclose(model.predict(grid), grid.rate / 0.3 * (1 - np.exp(-0.3 * grid.t)))


def test_predict_checks_each_new_group_separately(rng):
    X = pd.DataFrame({"t": np.tile(TIMES, 4), "subject": np.repeat(list("abcd"), len(TIMES)), "rate": 1.0})
    y = (1 - np.exp(-0.3 * X.t)) / 0.3 + rng.normal(0, 0.01, len(X))
    model = fit_formula(create_infusion(k=pf.Param(0.5, by="subject", random=True)), X, y)
    rows = pd.DataFrame({"t": [1.0, 2], "subject": ["e", "f"], "rate": [1.0, 2]})
    assert np.allclose(model.predict(rows), rows.rate / 0.3 * (1 - np.exp(-0.3 * rows.t)), rtol=0.01)
    with pytest.raises(ValueError, match="'rate' has several values"):
        model.predict(rows.assign(subject="e"))


def test_predict_accepts_any_rows_of_a_dose_that_identifies_experiments():
    X = pd.DataFrame({"t": np.tile(TIMES, 2), "amount": np.repeat([1.0, 3], len(TIMES))})
    y = X.amount * np.exp(-0.3 * X.t)
    ode = pf.ODE(lambda t, y, k: -k * y, initial_state=[0], doses=[(0, 0, "amount")], k=1)
    assert np.allclose(fit_formula(ode, X, y).predict(X.iloc[[0, -1]]), y.iloc[[0, -1]])
    with pytest.raises(ValueError, match="'amount' has several values"):
        fit_formula(ode, X[X.amount == 1], y[X.amount == 1]).predict(X.iloc[[0, -1]])


def test_observed_receives_the_time():
    ode = pf.ODE(lambda t, y, k: -k * y, initial_state=[1], observed=lambda y, t, drift: y + drift * t, k=1, drift=0)
    model = fit_formula(ode, TIMES, np.exp(-0.3 * TIMES) + 0.1 * TIMES)
    assert model.params_ == pytest.approx({"k": 0.3, "drift": 0.1})
    keyword_ode = pf.ODE(lambda x, y: -y, initial_state=[1], observed=lambda y, t: t * y, t=2)
    assert np.allclose(keyword_ode(TIMES)[:, 0], 2 * np.exp(-TIMES))


@pytest.mark.parametrize("event_target", [0, np.nan])
def test_rejects_dose_rows_at_the_times_of_observations(event_target):
    X = pd.DataFrame({"t": np.r_[TIMES, TIMES[10]], "amount": np.r_[0 * TIMES, 100]})
    ode = pf.ODE(lambda t, y, k: -k * y, initial_state=[1], doses=[(TIMES[10], 0, "amount")], k=1)
    with pytest.raises(ValueError, match=r"'amount' has several values.*doses"):
        fit_formula(ode, X, np.r_[np.exp(-TIMES), event_target])


def test_rejects_a_column_of_dose_events():
    X = pd.DataFrame({"t": TIMES**2, "amount": 100.0 * (np.arange(len(TIMES)) % 10 == 0)})
    with pytest.raises(ValueError, match=r"'amount' has several values.*doses"):
        fit_formula(pf.ODE(lambda t, y, k: -k * y, initial_state=[0], doses=[(0, 0, "amount")], k=1), X, TIMES)


@pytest.mark.parametrize("phases", [TIMES > 4, np.arange(len(TIMES)) % 7 > 4], ids=["consecutive", "alternating"])
def test_groups_that_are_periods_of_time_may_affect_only_the_observed_values(phases):
    X = pd.DataFrame({"t": TIMES, "phase": phases.astype(int)})
    y = np.exp(-0.3 * TIMES) * np.where(phases, 2, 1)
    with pytest.raises(ValueError, match=r"by='phase' follow each other in time.*np\.where"):
        fit_formula(pf.ODE(lambda t, y, k: -k * y, initial_state=[1], k=pf.Param(1, by="phase")), X, y)
    gain = pf.Param(1, by="phase")
    ode = pf.ODE(lambda t, y, k: -k * y, initial_state=[1], observed=lambda y, gain: gain * y, k=0.5, gain=gain)
    assert fit_formula(ode, X, y).params_["gain"] == pytest.approx({0: 1, 1: 2})


@pytest.mark.parametrize("depot_index", [0, 1])
def test_search_prefers_fast_absorption(depot_index):
    order = [depot_index, 1 - depot_index]

    def compute_ordered_rates(t, y, absorption, elimination):
        return np.array(compute_rates(t, y[order], absorption, elimination))[order]

    initial_state = np.array([10, 0])[order]
    ode = pf.ODE(compute_ordered_rates, initial_state=initial_state, observed=lambda y, volume: y[order[1]] / volume)
    Y = np.random.default_rng(0).normal(compute_amount(TIMES, 1.3, 0.15) / 30, 0.001, (4, len(TIMES)))
    for params in pf.Regressor(ode, readout=False).fit(TIMES, Y[0]).params_, pf.fit_curves(ode, TIMES, Y).params:
        assert params["absorption"] == pytest.approx(1.3, rel=0.05)
        assert params["volume"] == pytest.approx(30, rel=0.05)


def test_errors_include_estimated_target_weights():
    """Each target measures the same slope, so Meier's variance of a weighted mean is the reference."""
    t = np.repeat([1.0, 2, 3], 2)
    noise = np.array([1, -1, 1, -1, 1, -1])[:, None] * [0.1, 0.15]
    ode = pf.ODE(lambda t, y, slope: [slope], initial_state=[0], observed=[0, 0], slope=1)
    model = pf.Regressor(ode, readout=False).fit(t, 2 * t[:, None] + noise)
    precisions = 1 / np.sum(noise**2, axis=0)
    shares = precisions / precisions.sum()
    dofs = len(t) - shares
    terms = shares**2 / (precisions * dofs * (t @ t))
    stderr = np.sqrt(terms @ (1 + 4 * (1 - shares) / dofs))
    half_width = stderr * stats.t.ppf(0.975, 1 / np.sum(shares**2 / dofs))
    assert model.stderr_["slope"] == pytest.approx(stderr, rel=1e-4)
    assert model.propagate_uncertainty(lambda params: params["slope"]).upper - 2 == pytest.approx(half_width, rel=1e-4)
    assert model.profile_parameters(t, 2 * t[:, None] + noise)["slope"][1] - 2 == pytest.approx(half_width, rel=1e-4)
