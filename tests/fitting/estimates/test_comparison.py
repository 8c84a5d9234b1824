import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import phifit as pf


def simulate_line(row_count=40):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, row_count)
    return x, rng.normal(1 + 2 * x, 0.5)


def fit_polynomial(degree, x, y, loss="squared", **arguments):
    return pf.Regressor(pf.Polynomial(degree), l2=0, loss=loss).fit(x, y, **arguments)


@pytest.mark.parametrize("row_count", [40, 12_000])
def test_weighted_log_likelihood_is_the_normal_density(row_count):
    x, y = simulate_line(row_count)
    model = pickle.loads(pickle.dumps(fit_polynomial(1, x, y, sample_weight=1 + x)))
    residuals = y - model.predict(x)
    expected = stats.norm.logpdf(residuals, scale=np.sqrt(np.mean((1 + x) * residuals**2) / (1 + x))).sum()
    assert (model.log_likelihood_, model.edf_, model.aic_) == pytest.approx((expected, 2, 6 - 2 * expected))


def test_log_likelihood_of_a_large_penalized_fit_excludes_the_penalty():
    x, y = simulate_line(12_000)
    y = y + np.sin(8 * x)
    model = pf.Regressor(pf.Spline(20)).fit(x, y)
    residuals = y - model.predict(x)
    assert model.log_likelihood_ == pytest.approx(stats.norm.logpdf(residuals, scale=residuals.std()).sum(), abs=1e-3)


def test_known_sigma_and_classes_have_no_variance_parameter():
    x, y = simulate_line()
    model = fit_polynomial(1, x, y, sigma=0.4)
    assert model.aic_ == pytest.approx(4 - 2 * stats.norm.logpdf(y, model.predict(x), 0.4).sum())
    classifier = pf.Classifier(pf.Identity(), l2=0).fit(x, y > 3)
    expected = stats.bernoulli.logpmf(y > 3, classifier.predict_proba(x)[:, 1]).sum()
    assert classifier.aic_ == pytest.approx(4 - 2 * expected)


def test_p_value_is_the_f_test_in_either_order():
    x, y = simulate_line()
    models = [fit_polynomial(degree, x, y) for degree in (1, 3, 1)]
    smaller, larger = (np.sum((y - model.predict(x)) ** 2) for model in models[:2])
    expected = stats.f.sf((smaller - larger) / 2 / (larger / 36), 2, 36)
    assert pf.compare_models(*models)["p_value"].tolist() == pytest.approx([np.nan, expected, expected], nan_ok=True)


def test_p_value_of_counts_is_the_likelihood_ratio_test():
    x, _ = simulate_line()
    y = np.random.default_rng(1).poisson(np.exp(1 + x))
    models = [fit_polynomial(degree, x, y, "poisson") for degree in (1, 2)]
    smaller, larger = (stats.poisson.logpmf(y, model.predict(x)).sum() for model in models)
    assert pf.compare_models(*models)["p_value"][1] == pytest.approx(stats.chi2.sf(2 * (larger - smaller), 1))


def test_treatment_of_groups_is_the_t_test_of_their_means():
    rng = np.random.default_rng(0)
    values = rng.normal(rng.normal(size=(10, 1)) + np.arange(10)[:, None] % 2, 0.5, (10, 4))
    X = pd.DataFrame({"site": np.repeat(np.arange(10), 4), "arm": np.repeat([0.0, 1.0] * 5, 4)})
    formulas = [
        pf.Function(lambda x, a, b: a + b * x, a=pf.Param(0, by="site", random=True), b=pf.Param(0, fixed=is_fixed))
        for is_fixed in (True, False)
    ]
    table = pf.compare_models(*(pf.Regressor(formula, readout=False).fit(X, values.ravel()) for formula in formulas))
    expected = stats.ttest_ind(values[::2].mean(axis=1), values[1::2].mean(axis=1)).pvalue
    assert table["p_value"][1] == pytest.approx(expected, rel=0.02)


def test_different_rows_are_refused():
    x, y = simulate_line()
    with pytest.raises(ValueError, match="different values of y"):
        pf.compare_models(fit_polynomial(1, x[1:], y[1:]), fit_polynomial(2, x[:-1], y[:-1]))


def test_tuned_penalty_has_no_p_value():
    x, y = simulate_line()
    with pytest.warns(UserWarning, match="l2=0"):
        table = pf.compare_models(fit_polynomial(1, x, y), pf.Regressor(pf.Spline(8)).fit(x, y))
    assert table["p_value"].isna().all()


def test_robust_loss_has_no_log_likelihood():
    model = fit_polynomial(1, *simulate_line(), "huber")
    assert not hasattr(model, "aic_")
    with pytest.raises(ValueError, match="robust loss"):
        _ = model.log_likelihood_


def test_edf_without_a_penalty_is_the_rank():
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"x": rng.random(120), "level": rng.choice(list("abc"), 120)})
    for loss in ("squared", "poisson", "gamma"):
        assert pf.Regressor(pf.Identity(), loss=loss, l2=0).fit(X, 1 + rng.poisson(3, 120)).edf_ == 4


def test_different_sigma_or_tweedie_power_has_no_p_value():
    x, y = simulate_line()
    y = np.abs(y)
    sigma_models = [fit_polynomial(degree, x, y, sigma=sigma) for degree, sigma in ((1, 0.25), (2, 0.5))]
    power_models = [
        pf.Regressor(pf.Polynomial(degree), l2=0, loss="tweedie", tweedie_power=power).fit(x, y)
        for degree, power in ((1, 1.9), (2, 1.1))
    ]
    for models in (sigma_models, power_models):
        with pytest.warns(UserWarning, match="losses or weights differ"):
            assert np.isnan(pf.compare_models(*models)["p_value"][1])
    assert 0 < pf.compare_models(fit_polynomial(1, x, y, sigma=0.5), sigma_models[1])["p_value"][1] < 1
