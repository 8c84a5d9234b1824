"""User NumPy code gets exact derivatives or finite differences, and always the value that NumPy computes."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal, special
from scipy.integrate import odeint
from scipy.optimize import least_squares

import phifit as pf
from phifit.graph.numpy_rules import trace
from phifit.graph.tracer import TRACED_ROW_COUNT
from tests.support import RowInvariantOperand, assert_close, check_graph, check_jacobian


class Convolution(pf.FeatureFunction):
    """A convolution with three taps along each spatial axis and "same" padding."""

    def parameters(self, shape):
        taps = 3 ** (len(shape) - 1) * shape[-1]
        return {"kernel": np.sin(np.arange(2.0 * taps)).reshape(taps, 2) / 3}

    def forward(self, x, kernel):
        axes = tuple(range(1, x.ndim - 1))
        padded = np.pad(x, [(0, 0), *[(1, 1)] * len(axes), (0, 0)])
        return sliding_window_view(padded, [3] * len(axes), axes).reshape(*x.shape[:-1], -1) @ kernel


def correlate_with_scipy(X, kernel):
    kernels = [np.moveaxis(k.reshape(-1, *[3] * (X.ndim - 2)), 0, -1) for k in kernel.T]
    padded = np.pad(X, [(0, 0), *[(1, 1)] * (X.ndim - 2), (0, 0)])
    return np.concatenate([signal.correlate(padded, k[None], "valid", "direct") for k in kernels], axis=-1)


@pytest.mark.parametrize("shape", [(7, 2), (4, 5, 2)], ids=["1-D", "2-D"])
class TestConvolution:
    def test_value_and_derivatives_match_scipy(self, shape, executor, dtype, rng):
        operands = [rng.normal(size=(6, *shape)), RowInvariantOperand(Convolution().parameters(shape)["kernel"])]
        check_graph(
            lambda *nodes: trace(Convolution().forward, *nodes), correlate_with_scipy, operands, executor, dtype
        )

    def test_two_layers_match_scipy(self, shape, executor, rng):
        X = rng.normal(size=(6, *shape))
        f = (Convolution() >> pf.Tanh() >> Convolution()).build(X)
        kernel = Convolution().parameters(shape)["kernel"]
        assert_close(f(X), correlate_with_scipy(np.tanh(correlate_with_scipy(X, kernel)), kernel))
        check_jacobian(f, X)

    def test_fit_recovers_kernel(self, shape, executor, rng):
        X = rng.normal(size=(20, *shape))
        kernel = rng.normal(size=(2 * 3 ** (len(shape) - 1), 2))
        model = pf.Regressor(Convolution(), readout=False, max_iter=100)  # the limit selects the general solver
        model.fit(X, correlate_with_scipy(X, kernel).reshape(20, -1))
        assert (model.report_.executor, model.report_.notes) == (executor, [])
        assert_close(model.features_.theta, kernel.ravel(), 1e-7)


def test_subclass_is_traced_and_runs_natively(rng):
    class Decay(pf.FeatureFunction):
        def parameters(self, shape):
            return {"rate": np.ones(shape)}

        def forward(self, x, rate):
            return np.exp(-rate * x)

    X = rng.uniform(0, 3, (5000, 2))
    model = pf.Regressor(Decay()).fit(X, np.exp(-X * [0.5, 2]) @ [3, -1])
    assert (model.report_.executor, model.report_.notes) == ("native", [])
    assert_close(model.features_.theta, [0.5, 2], 1e-6)
    assert_close(Decay().build(X).jacobian(X), (-X * np.exp(-X))[:, :, None] * np.eye(2), 1e-14)


x = np.linspace(0.1, 3, 60)
GLOBAL_ARRAY = np.cos(5 * x)


def mutate_view(x, a, b):
    y = a * x
    column = y[:, 0]
    column += b
    return y


def mutate_alias(x, a, b):
    y = np.zeros(x.shape)
    alias = y
    alias += a * x
    return y + b


def assign_by_mask(x, a, b):
    y = a * x
    y[x > 1] = b * x[x > 1]
    return y


def mutate_input(x, a, b):
    x[:, 0][:] = a * x[:, 0]
    return x + b


def suppress_type_error(x, a, b):
    try:
        return math.exp(a) * x + b
    except TypeError:
        return a * x + b


UNTRACEABLE = {
    "branches": lambda x, a, b: a * x + b if a > 0 else x,
    "loops over rows": lambda x, a, b: np.array([a * v if v > 1 else b for v in x[:, 0]]),
    "centers": lambda x, a, b: a * (x - x.mean()) + b,
    "accumulates": lambda x, a, b: b * np.cumsum(np.exp(-a * x)),
    "counts rows": lambda x, a, b: a * x / len(x) + b,
    "counts entries": lambda x, a, b: a * x + b / x.size,
    "shifts by the traced row count": lambda x, a, b: a * np.roll(x, TRACED_ROW_COUNT, axis=0) + b,
    "reads a global array": lambda x, a, b: a * x[:, 0] + b * GLOBAL_ARRAY,
    "slices a global array": lambda x, a, b: a * x[:, 0] + b * (GLOBAL_ARRAY < 0)[: len(x)],
    "checks types": lambda x, a, b: a * x + b * isinstance(x, np.ndarray),
    "integrates": lambda x, a, b: odeint(lambda y, t: -a * y * y, b, np.r_[0, x[:, 0]], rtol=1e-12, atol=1e-12)[1:],
    "calls scipy": lambda x, a, b: b * special.spherical_jn(0, a * x),
    **{f.__name__: f for f in (mutate_view, mutate_alias, assign_by_mask, mutate_input, suppress_type_error)},
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_untraceable_code_fit_matches_scipy(name, rng):
    function = UNTRACEABLE[name]
    original = x.copy()

    def compute_curve(theta):
        return np.ravel(function(x[:, None].copy(), *theta))

    y = compute_curve([1.3, 0.7]) + 0.01 * rng.normal(size=len(x))
    expected = least_squares(lambda theta: compute_curve(theta) - y, [1, 1], "3-point", xtol=1e-14, ftol=1e-14)
    model = pf.Regressor(pf.Function(function, a=1, b=1), readout=False).fit(x, y)
    assert_close(model.features_.theta, expected.x, 1e-5)
    assert_close(model.predict(x), compute_curve(expected.x), 1e-5)
    assert_close(model.features_.jacobian(x), expected.jac, 1e-4)
    assert "cannot be traced" in repr(model.report_)
    assert "finite differences" in repr(model.report_)
    assert np.array_equal(x, original)


@pytest.mark.parametrize("row_count", [3, TRACED_ROW_COUNT, 40])
def test_row_count_dependence_is_detected_at_zero_initial_value(row_count):
    f = pf.Function(lambda x, a: a * x / len(x), a=0)
    assert pf.Regressor(f, readout=False).fit(x[:row_count], x[:row_count]).params_["a"] == pytest.approx(row_count)


def test_row_count_dependence_is_detected_at_zero_input():
    f = pf.Linear(1, theta=[0.0]) >> pf.Function(lambda x: x / len(x))
    assert_close(f.jacobian(x), x[:, None] / len(x), 1e-7)


def test_view_mutation_is_detected_when_initially_a_no_op():
    def scale_view(x, a):
        y = x + 0
        view = y[:, 0]
        view *= a
        return y

    assert pf.Regressor(pf.Function(scale_view, a=1), readout=False).fit(x, 2 * x).params_["a"] == pytest.approx(2)


def test_coupled_rows_are_never_split_into_chunks():
    large_x = np.linspace(0, 1, 300_000)
    f = pf.Function(lambda x, a, b: a * (x - x.mean()) + b, a=1, b=1)
    model = pf.Regressor(f, readout=False).fit(large_x, 2 * large_x)
    assert model.params_ == pytest.approx({"a": 2, "b": 1})
    assert_close(model.predict(large_x), 2 * large_x, 1e-7)


def test_each_fit_retraces_code():
    settings = {"power": 1}
    f = pf.Function(lambda x, a: a * x ** settings["power"], a=1)
    model = pf.Regressor(f, readout=False).fit(x, 3 * x)
    settings["power"] = 2
    assert model.fit(x, 5 * x**2).params_["a"] == pytest.approx(5)


def test_network_with_untraceable_code_recovers_parameters():
    f = pf.Dense(1) >> pf.Function(lambda x: special.spherical_jn(0, x))
    initial = f.build(x).set_theta([1.0, 0.1])
    model = pf.Regressor(initial, l2=0).fit(x, 4 * special.spherical_jn(0, 1.2 * x) + 1)
    assert_close([*model.features_.theta, *model.coef_, model.intercept_], [1.2, 0, 4, 1], 1e-5)


@pytest.mark.parametrize("options", [{"solver": "adam"}, {"early_stopping": True}], ids=str)
def test_row_subsetting_options_reject_untraceable_code(options):
    with pytest.raises(ValueError, match=r"assign_by_mask.*cannot be traced"):
        pf.Regressor(pf.Function(assign_by_mask, a=1, b=1), **options).fit(x, x)


def test_broadcasting_column_against_vector_is_rejected():
    with pytest.raises(ValueError, match=r"combines \(n,\) with \(n, 1\)"):
        pf.Function(lambda x, a: a * x[:, 0] + x, a=1).build(np.arange(30.0))


def test_layer_stored_as_subclass_attribute_is_rejected():
    class Block(pf.FeatureFunction):
        def __init__(self):
            self.inner = pf.Linear(1, theta=[2.0])

        def forward(self, x):
            return self.inner(x)

    with pytest.raises(TypeError, match=r"Block\.inner would not be fitted"):
        Block().build(np.arange(30.0))


def test_zero_weight_rows_are_passed_to_untraced_code():
    def compute_sums(x, a, b):
        return a * np.cumsum(x) + b * GLOBAL_ARRAY

    y = np.where(x > 1, compute_sums(x, 2, 3), 1e6)
    model = pf.Regressor(pf.Function(compute_sums, a=1, b=1), readout=False).fit(x, y, sample_weight=x > 1)
    assert model.params_ == pytest.approx({"a": 2, "b": 3})


@pytest.mark.parametrize("noise_shape", [(), (len(x), 1)])
def test_nondeterministic_code_is_rejected(noise_shape, rng):
    with pytest.raises(ValueError, match="is not deterministic"):
        pf.Regressor(pf.Function(lambda x, a: a * x + rng.normal(0, 1e-3, noise_shape), a=1)).fit(x, x)


@pytest.fixture
def sequences(rng):
    return [rng.normal(size=(length, 1)) for length in rng.integers(3, 12, 30)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x[:, -1],
        lambda x, a: a * x.mean(axis=1),
        lambda x, a: np.diff(x, axis=1),
        lambda x, a: x[:, ::-1],
        lambda x, a: np.median(np.asarray(x), axis=1),
    ],
)
def test_code_that_reads_padding_is_rejected(function, sequences):
    with pytest.raises(ValueError, match="reads the padding of sequences that are shorter than 11 steps"):
        pf.Function(function, a=0).build(sequences)


@pytest.mark.parametrize("function", [np.tanh, lambda x: x[:, 0], lambda x: x.max(axis=1), lambda x: x.cumsum(axis=1)])
def test_code_that_ignores_padding_is_exact(function, sequences):
    for actual, sequence in zip(pf.Function(function)(sequences), sequences, strict=True):
        assert_close(actual, function(sequence[None])[0])


@pytest.mark.parametrize("name", ["parts", "_parts", "_local", "_schema", "_settled", "_traces", "layers", "params"])
def test_user_attributes_do_not_collide_with_the_layer_protocol(name):
    class Decay(pf.FeatureFunction):
        def __init__(self):
            setattr(self, name, [2.0])

        def parameters(self, shape):
            return {"rate": 1.0}

        def forward(self, x, rate):
            return getattr(self, name)[0] * np.exp(-rate * x)

    x = np.linspace(0, 5, 30)
    model = pf.Regressor(Decay(), readout=False).fit(x, 2 * np.exp(-0.5 * x))
    assert model.features_.theta == pytest.approx([0.5])
