from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator
from scipy.special import expit, softmax

import phifit as pf
from phifit.inference import posterior

FILES = Path(__file__).parent / "files"
NEAREST_RESIZE = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'


def load_sample(name):
    sample = np.load(FILES / f"{name}.npz")
    return pf.import_onnx(FILES / f"{name}.onnx"), sample["X"].astype(float), sample["expected"]


def write_model(directory, body, shape="N, 3", constants="", opset=22, **arrays):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>'
    model = onnx.parser.parse_model(f"{header} test (float[{shape}] x) => (float[] y) <{constants}> {{ {body} }}")
    model.graph.output[0].type.tensor_type.shape.dim.add()
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(a.astype("float32"), name) for name, a in arrays.items()
    )
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


@pytest.mark.parametrize("name", sorted(path.stem for path in FILES.glob("*.onnx")))
def test_exported_files_give_their_librarys_outputs(name):
    network, X, expected = load_sample(name)
    np.testing.assert_allclose(network(X), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("body", "shape", "weights"),
    [
        ('y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)', (2, 8), {"w": (3, 2, 3)}),
        ("y = Conv<group=2, pads=[0, 1, 2, 0]>(x, w, b)", (2, 4, 5), {"w": (4, 1, 2, 2), "b": (4,)}),
        ("y = MaxPool<kernel_shape=[2], dilations=[2], strides=[3], ceil_mode=1>(x)", (2, 10), {}),
        ("y, h = GRU<hidden_size=2, layout=1>(x, w, r, b)", (4, 3), {"w": (1, 6, 3), "r": (1, 6, 2), "b": (1, 12)}),
        (
            "y = ConvTranspose<strides=[2], pads=[1, 3], output_padding=[1]>(x, w, b)",
            (2, 5),
            {"w": (2, 3, 3), "b": (3,)},
        ),
        ("y = ConvTranspose<strides=[3, 2], dilations=[1, 2]>(x, w)", (2, 3, 4), {"w": (2, 3, 2, 3)}),
        ('y = ai.onnx.ml.Normalizer<norm="MAX">(x)', (9,), {}),
        ("i = Constant<value_ints=[2, 0]>() y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", (3,), {}),
        ("y = Mish(x)", (3,), {}),
        ("y = Floor(x)", (3,), {}),
        ("y = Celu<alpha=2.0>(x)", (3,), {}),
        ("a = Constant<value_ints=[1]>() y = ReduceLogSumExp<keepdims=0>(x, a)", (3, 2), {}),
        ("k = Constant<value_int=1>() y = Trilu(x, k)", (3, 4), {}),
        ("y = Trilu<upper=0>(x)", (3, 4), {}),
        (f"s = Constant<value_floats=[1.0, 1.0, 2.0, 1.5]>() y = {NEAREST_RESIZE}(x, , s)", (2, 3, 5), {}),
        (f"s = Constant<value_ints=[2, 2, 7, 3]>() y = {NEAREST_RESIZE}(x, , , s)", (2, 3, 5), {}),
        ("y = Gemm<alpha=2.0, beta=0.5>(x, w, b)", (3,), {"w": (3, 2), "b": (2,)}),
    ],
)
def test_operators_match_the_reference_evaluator(tmp_path, rng, body, shape, weights):
    arrays = {name: rng.normal(size=size) for name, size in weights.items()}
    path = write_model(tmp_path, body, ", ".join(map(str, ("N", *shape))), **arrays)
    X = rng.normal(size=(2, *shape)).astype("float32")
    np.testing.assert_allclose(pf.import_onnx(path)(X), ReferenceEvaluator(str(path)).run(None, {"x": X})[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["torch_dense", "torch_lstm"])
def test_a_network_is_saved_unchanged_and_can_be_fine_tuned(tmp_path, rng, name):
    network, X, expected = load_sample(name)
    pf.save(pf.Regressor(network, readout=False, max_iter=0).fit(X, expected), tmp_path / "model.phifit")
    np.testing.assert_allclose(pf.load(tmp_path / "model.phifit").predict(X), expected, atol=2e-5)

    teacher, _, _ = load_sample(name)
    teacher.set_theta(teacher.theta * rng.normal(1, 0.2, teacher.n_theta))
    rows = rng.normal(size=(300, *X.shape[1:]))
    model = pf.Regressor(network, readout=False, max_iter=8).fit(rows[:200], teacher(rows[:200]))
    errors = [np.abs(predict(rows[200:]) - teacher(rows[200:])).mean() for predict in (model.predict, network)]
    assert errors[0] < 0.2 * errors[1]


@pytest.mark.parametrize(
    ("body", "compute_expected"),
    [
        ("s = Shape(x) z = Expand(c, s) y = Add(x, z)", lambda X: np.add(X, [1, 2])),
        ("y = Mul(x, c)", lambda X: X * [1, 2]),
        ("y = Concat<axis=1>(x, c)", lambda X: np.hstack([X, np.broadcast_to([1, 2], X.shape)])),
        ("z = ReduceProd(x, axes) y = Expand(z, shape)", lambda X: X * X[:, ::-1]),
        ("y = Tile(x, repeats)", lambda X: np.hstack([X, X])),
    ],
)
def test_a_fixed_batch_size_in_constants_is_ignored(tmp_path, rng, body, compute_expected):
    constants = "float[2, 2] c = {1, 2, 1, 2}, int64[2] shape = {2, 2}, int64[1] axes = {1}, int64[2] repeats = {1, 2}"
    X = rng.normal(size=(7, 2))
    np.testing.assert_allclose(pf.import_onnx(write_model(tmp_path, body, "2, 2", constants))(X), compute_expected(X))


@pytest.mark.parametrize(
    ("body", "opset", "compute_expected"),
    [
        ("z = Reshape(x, shape) p = GlobalMaxPool(z) y = Flatten(p)", 22, lambda X: X.max(axis=1, keepdims=True)),
        ("y = Pad(x, pads)", 22, lambda X: np.pad(X[:, :-2], [(0, 0), (1, 0)])),
        ("y = Pad<pads=[0, 1, 0, 0], value=2.0>(x)", 10, lambda X: np.insert(X, 0, 2, axis=1)),
        ("y = Clip<min=0.0, max=0.5>(x)", 10, lambda X: X.clip(0, 0.5)),
        ("b = Cast<to=9>(x) n = Not(b) y = Cast<to=1>(n)", 22, lambda X: X == 0),
    ],
)
def test_operator_variants_with_a_batch_of_one(tmp_path, rng, body, opset, compute_expected):
    path = write_model(tmp_path, body, "1, 4", "int64[3] shape = {-1, 1, 4}, int64[4] pads = {0, 1, 0, -2}", opset)
    X = rng.normal(size=(7, 4)).round()
    np.testing.assert_allclose(pf.import_onnx(path)(X), compute_expected(X))


def test_a_constant_that_differs_between_rows_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Add node 'y' fails"):
        pf.import_onnx(write_model(tmp_path, "y = Add(x, c)", "2, 2", "float[2, 2] c = {1, 2, 3, 4}"))


def test_a_binary_classifier_takes_a_logit_for_each_class(tmp_path, rng):
    network = pf.import_onnx(write_model(tmp_path, "y = MatMul(x, w)", w=rng.normal(size=(3, 2))))
    X = rng.normal(size=(40, 3))
    pf.save(pf.Classifier(network, readout=False, max_iter=0).fit(X, X[:, 0] > 0), tmp_path / "model.phifit")
    np.testing.assert_allclose(pf.load(tmp_path / "model.phifit").predict_proba(X), softmax(network(X), 1), atol=1e-5)


@pytest.mark.parametrize("name", ["torch_dense", "sklearn_binary", "sklearn_logistic"])
def test_a_classifier_keeps_the_files_probabilities(tmp_path, name):
    network, X, expected = load_sample(name)
    model = pf.Classifier(network, readout=False, max_iter=0).fit(X, np.arange(len(X)) % expected.shape[1])
    pf.save(model, tmp_path / "model.phifit")
    np.testing.assert_allclose(pf.load(tmp_path / "model.phifit").predict_proba(X), expected, atol=2e-5)


def test_a_binary_classifier_keeps_a_final_sigmoid(tmp_path, rng):
    body = "logit = MatMul(x, w) p = Sigmoid(logit) y = Flatten(p)"
    network = pf.import_onnx(write_model(tmp_path, body, w=rng.normal(size=(3, 1))))
    X = rng.normal(size=(40, 3))
    model = pf.Classifier(network, readout=False, max_iter=0).fit(X, X[:, 0] > 0)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1:], network(X), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "compute_expected"),
    [
        ("p = Softmax(x) y = Gather<axis=1>(p, last)", lambda X: softmax(X[:, -1], 1)),
        ("p = LogSoftmax(x) q = Exp(p) y = ReduceMean<keepdims=0>(q, one)", lambda X: softmax(X, 2).mean(axis=1)),
        ("p = Sigmoid(x) q = ReduceMean(p, axes) y = Flatten(q)", lambda X: expit(X).mean(axis=(1, 2))[:, None]),
    ],
)
def test_a_classifier_keeps_selected_or_averaged_probabilities(tmp_path, rng, body, compute_expected):
    constants = "int64 last = {-1}, int64[1] one = {1}, int64[2] axes = {1, 2}"
    network = pf.import_onnx(write_model(tmp_path, body, "N, 4, 3", constants))
    X = rng.normal(0, 3, size=(30, 4, 3))
    expected = compute_expected(X)
    class_count = max(2, expected.shape[1])
    model = pf.Classifier(network, readout=False, max_iter=0).fit(X, np.arange(30) % class_count)
    np.testing.assert_allclose(model.predict_proba(X)[:, -expected.shape[1] :], expected, atol=1e-5)


@pytest.mark.parametrize("is_multilabel", [False, True])
@pytest.mark.parametrize(
    ("body", "compute_expected"),
    [
        ("y = Softmax(x)", lambda X: softmax(X, 1)),
        ("y = LogSoftmax(x)", lambda X: softmax(X, 1)),
        ("y = Sigmoid(x)", expit),
        ("p = Sigmoid(x) q = Sub(one, p) y = Concat<axis=1>(p, q, p)", lambda X: expit(np.hstack([X, -X, X]))),
    ],
)
def test_a_classifier_keeps_probabilities_under_either_link(tmp_path, rng, body, compute_expected, is_multilabel):
    network = pf.import_onnx(write_model(tmp_path, body, constants="float one = {1}"))
    X = rng.normal(0, 2, size=(30, 3))
    expected = compute_expected(X)
    y = np.arange(30) % expected.shape[1]
    if is_multilabel:
        y = np.eye(expected.shape[1], dtype=int)[y]
    else:
        expected /= expected.sum(axis=1, keepdims=True)
    model = pf.Classifier(network, readout=False, max_iter=0).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-5)


def test_targets_that_skl2onnx_stacks_in_one_column_stay_in_their_rows(tmp_path, rng):
    body = "product = MatMul(x, w) targets = Add(product, b) y = Reshape(targets, shape)"
    path = write_model(tmp_path, body, constants="int64[2] shape = {-1, 1}", w=np.eye(3), b=np.ones(3))
    X = rng.normal(size=(4, 3))
    np.testing.assert_allclose(pf.import_onnx(path)(X), X + 1)


def test_a_hidden_tensor_and_an_open_length_can_be_chosen(tmp_path):
    path = write_model(tmp_path, "hidden = Relu(x) y = Hardmax(hidden)", "N, T")
    with pytest.raises(ValueError, match=r"rows of shape \('any',\)"):
        pf.import_onnx(path)
    with pytest.raises(ValueError, match="unsupported operators Hardmax"):
        pf.import_onnx(path, input_shape=[2])
    network = pf.import_onnx(path, output="hidden", input_shape=[2])
    assert network([[-1.0, 2.0]]).tolist() == [[0, 2]]
    with pytest.raises(ValueError, match=r"takes rows of shape \(2,\)"):
        network(np.ones((1, 3)))


@pytest.mark.parametrize(
    ("body", "constants", "message"),
    [
        ("y = Softmax<axis=0>(x)", "", "Softmax node 'y' fails: it reduces over the rows"),
        ('y = Resize<mode="linear">(x, , s)', "float[2] s = {1, 2}", "it has the modes .'linear'"),
        ("z = ConstantOfShape(s) y = Add(x, z)", "int64[2] s = {1000000, 1000000}", "the limit is"),
    ],
)
def test_an_inexpressible_graph_is_refused(tmp_path, body, constants, message):
    with pytest.raises(ValueError, match=message):
        pf.import_onnx(write_model(tmp_path, body, constants=constants))


def test_a_malformed_file_is_refused(tmp_path):
    for content in (b"", b"not a model", (FILES / "torch_dense.onnx").read_bytes()[:500]):
        (tmp_path / "broken.onnx").write_bytes(content)
        with pytest.raises(ValueError, match="not a valid ONNX model"):
            pf.import_onnx(tmp_path / "broken.onnx")


def test_external_data_must_lie_in_the_files_directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    path = write_model(directory, "y = MatMul(x, w)", w=np.eye(3))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert pf.import_onnx(path)([[1.0, 2.0, 3.0]]).tolist() == [[1, 2, 3]]

    (directory / "weights").rename(tmp_path / "weights")
    (directory / "link").symlink_to(tmp_path / "weights")
    for location in ("../weights", str(tmp_path / "weights"), "link"):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="its own directory"):
            pf.import_onnx(path)


def test_saving_does_not_evaluate_the_network_for_each_unidentified_weight(tmp_path, monkeypatch):
    network, X, expected = load_sample("torch_lstm")
    check_linearity = Mock(wraps=posterior._is_linear_along)
    monkeypatch.setattr(posterior, "_is_linear_along", check_linearity)
    pf.save(pf.Regressor(network, readout=False, max_iter=0).fit(X, expected), tmp_path / "model.phifit")
    assert check_linearity.call_count < network.n_theta / 10
