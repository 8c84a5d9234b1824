import pickle

import numpy as np
import pandas as pd
import pytest

import phifit as pf
from phifit.fitting.automatic import search
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error")


def draw_mixed_table(rng, row_count):
    frame = pd.DataFrame(
        {
            "x": rng.uniform(-2, 2, row_count),
            "income": np.exp(3 * rng.normal(size=row_count)),
            "kind": rng.choice(list("abc"), row_count),
            "shop": [f"s{i}" for i in rng.permutation(row_count) % 60],
            "day": np.datetime64("2020-01-01") + rng.integers(0, 200, row_count),
        }
    )
    truth = np.sin(2 * frame["x"]) * (frame["kind"] == "a") + (frame["income"] > 1) + (frame["day"].dt.day_of_week > 4)
    frame.loc[::10, "x"] = np.nan
    return frame, truth.to_numpy()


@pytest.fixture(scope="module")
def mixed_table_fit():
    rng = np.random.default_rng(0)
    frame, truth = draw_mixed_table(rng, 3000)
    y = truth + rng.normal(0, 0.2, len(truth))
    return pf.Regressor().fit(frame[:800], y[:800]), frame[800:], y[800:]


def test_mixed_table_reaches_noise_floor_with_calibrated_intervals(mixed_table_fit):
    model, frame, y = mixed_table_fit
    lower, upper = model.predict_interval(frame)
    assert np.std(model.predict(frame) - y) < 0.29
    assert abs(np.mean((lower <= y) & (y <= upper)) - 0.9) < 0.04


def test_automatic_model_is_a_composition_of_public_features(mixed_table_fit):
    model, frame, _ = mixed_table_fit
    assert repr(eval(repr(model.features_), {name: getattr(pf, name) for name in pf.__all__})) == repr(model.features_)
    assert_close(model.features_(frame) @ model.coef_ + model.intercept_, model.predict(frame), 1e-4)
    assert_close(model.components(frame).sum(axis=1) + model.intercept_, model.predict(frame), 1e-4)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(frame), model.predict(frame))
    assert "trees:" in model.summary()


def test_noiseless_function_and_gradient_are_recovered():
    x = np.linspace(0, 1, 120)[:, None]
    x_test = np.linspace(0.02, 0.98, 777)[:, None]
    model = pf.Regressor().fit(x, np.sin(7 * x[:, 0]))
    assert_close(model.predict(x_test), np.sin(7 * x_test[:, 0]), 2e-4)
    assert_close(model.gradient(x_test), 7 * np.cos(7 * x_test), 2e-3)


def test_wide_table_with_latent_factors_is_fitted(rng):
    X = rng.normal(size=(1030, 3)) @ rng.normal(size=(3, 200)) + rng.normal(size=(1030, 200))
    y = X.mean(axis=1)
    assert pf.Regressor().fit(X[:30], y[:30]).score(X[30:], y[30:]) > 0.3


def test_predictions_are_invariant_to_units_and_thread_count(rng):
    X = rng.random((60, 2))
    y = X[:, 0] + (X[:, 1] > 0.5) + rng.normal(0, 0.1, 60)
    serial, parallel = (pf.Regressor(n_jobs=n_jobs).fit(X, y).predict(X) for n_jobs in (1, 2))
    assert np.array_equal(serial, parallel)
    assert_close((pf.Regressor().fit(1e-12 * X + 1e-10, 7 * y - 3).predict(1e-12 * X + 1e-10) + 3) / 7, serial, 0.02)


def test_probabilities_are_calibrated_despite_singleton_class(rng):
    X = rng.normal(size=(3400, 3))
    true_probability = 1 / (1 + np.exp(-2 * X[:, 0] * X[:, 1]))
    y = np.where(rng.random(len(X)) < true_probability, "yes", "no").astype(object)
    y[0] = "isolated"
    predicted = pf.Classifier().fit(X[:600], y[:600]).predict_proba(X[600:])[:, 2]
    for bin_start in (0, 0.25, 0.5, 0.75):
        is_in_bin = (bin_start <= predicted) & (predicted < bin_start + 0.25)
        assert abs(predicted[is_in_bin].mean() - true_probability[600:][is_in_bin].mean()) < 0.07


@pytest.mark.parametrize("member_count", [1, 3])
def test_ensemble_parameter_sets_member_count(member_count, rng):
    X = rng.random((50, 2))
    assert len(pf.Regressor(ensemble=member_count).fit(X, np.sin(5 * X[:, 0])).components(X).columns) == member_count


def test_quantile_loss_recovers_conditional_quantile(rng):
    X = rng.random((2500, 2))
    y = X[:, 0] + X[:, 1] * rng.normal(size=len(X))
    predicted = pf.Regressor(loss="quantile", quantile=0.9).fit(X[:500], y[:500]).predict(X[500:])
    assert abs(np.mean(y[500:] < predicted) - 0.9) < 0.05
    assert np.abs(predicted - X[500:] @ [1, 1.2816]).mean() < 0.2


def test_timeout_returns_usable_model(rng):
    X = rng.random((3000, 2))
    with pytest.warns(UserWarning, match="Raise max_time"):
        model = pf.Regressor(max_time=1e-6).fit(X, X[:, 0])
    assert model.score(X, X[:, 0]) > 0.99
    assert model.report_.reason == "max_time"


def test_sparse_signal_is_recovered_with_calibrated_intervals(rng):
    X = rng.normal(size=(1050, 200))
    y = X[:, :3].sum(axis=1) + rng.normal(0, 0.5, len(X))
    model = pf.Regressor().fit(X[:50], y[:50])
    lower, upper = model.predict_interval(X[50:])
    assert np.std(model.predict(X[50:]) - y[50:]) < 0.7
    assert np.median(upper - lower) < 3
    assert np.mean((lower <= y[50:]) & (y[50:] <= upper)) > 0.8


def test_duplicate_rows_do_not_leak_into_validation(rng):
    X = rng.normal(size=(1120, 4))
    y = X[:, 0] + rng.normal(size=len(X))
    model = pf.Regressor().fit(np.tile(X[:120], (3, 1)), np.tile(y[:120], 3))
    lower, upper = model.predict_interval(X[120:])
    assert np.mean((lower <= y[120:]) & (y[120:] <= upper)) > 0.8


def test_count_intervals_are_clipped_at_zero(rng):
    X = rng.uniform(0, 3, (90, 1))
    model = pf.Regressor().fit(X, rng.poisson(np.exp(1.5 * X[:, 0] - 2)))
    assert (model.predict_interval(X)[0] >= np.minimum(0, model.predict(X)) - 1e-4).all()


def test_rare_class_keeps_its_base_rate(rng):
    X = rng.normal(size=(10_500, 4))
    labels = np.isin(np.arange(500), np.argsort(X[:500, 0] + rng.gumbel(size=500))[-5:])
    assert pf.Classifier().fit(X[:500], labels).predict_proba(X[500:])[:, 1].mean() == pytest.approx(0.01, rel=0.25)


def test_rare_counts_match_their_total_and_get_no_zero_rate(rng):
    X = rng.lognormal(size=(800, 3))
    exposure = rng.uniform(0.2, 1, 800)
    claims = rng.poisson(0.1 * exposure)
    rates = pf.Regressor(loss="poisson").fit(X, claims / exposure, exposure).predict(X)
    assert rates @ exposure == pytest.approx(claims.sum(), rel=1e-3)
    assert rates.min() > 0.03


def test_smooth_family_is_not_fitted_to_a_large_table_of_steps(rng, monkeypatch):
    fitted_names = set()
    fit_family = search._fit_family

    def record_fit(family, *arguments):
        fitted_names.add(family.name)
        return fit_family(family, *arguments)

    monkeypatch.setattr(search, "_fit_family", record_fit)
    X = rng.random((2100, 3))
    pf.Regressor(max_iter=2, ensemble=1).fit(X, np.floor(4 * X[:, 0]) + rng.normal(0, 0.1, 2100))
    assert "trees" in fitted_names
    assert "smooth" not in fitted_names
