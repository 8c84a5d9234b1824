"""The Laplace approximation: a normal posterior of the parameters, centered on their fitted values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from scipy import sparse
from scipy.linalg import lapack

from phifit.data.sampling import draw_retained_sample
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.jacobian import build_row_gradients, build_sparse_matrix, compute_jacobian
from phifit.engine.numpy_program import evaluate_row_invariant
from phifit.engine.program import run_once
from phifit.engine.threads import ThreadPool
from phifit.graph.callback import get_untraced_reason
from phifit.graph.derivatives import vjp
from phifit.graph.elementwise import multiply_no_nan
from phifit.graph.layout import concatenate_flat, sum_over
from phifit.graph.linearity import is_linear_in_parameters
from phifit.graph.node import Array, Node, as_per_row, constant, parameter
from phifit.graph.products import sum_over_rows
from phifit.graph.sparse import count_nonzeros, get_nonzeros
from phifit.inference.covariance import MAX_DENSE_SIZE, Covariance, invert_precision
from phifit.inference.target_variances import TargetVariances
from phifit.solvers.curvature import Curvature, GramMatrix, JacobianMatrix
from phifit.solvers.linearization import find_linearization
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.solve import SolverResult

MAX_NETWORK_PARAMETER_COUNT = 1500  # in a posterior; more would cover earlier layers, at a cubic cost
MIN_RESIDUAL_DOF = 0.1  # below it, a fit counts as an interpolation, whose noise variance is unknown
_CHUNK_ELEMENT_COUNT = 1 << 22  # Jacobian entries in memory at a time
MAX_VARIANCE_INFLATION = 1e11  # a parameter with a larger variance inflation factor is unidentifiable
# The limit for a linear model that QR factorizes. Its Jacobian is exact, and QR does not square the condition number.
_MAX_QR_VARIANCE_INFLATION = 1e20
# With a higher inflation, a variance under QR is that of the smallest jitter, so the Jacobian may be singular.
_MAX_FULL_RANK_INFLATION = 1e24
_CANCELLATION_RATIO = 1e-6  # of the variance that a linear combination would have if its terms were independent
_MAX_UNPENALIZED_SIZE = 64  # parameters; `summary()` lists no more coefficients
_UNPENALIZED_RIDGE = 1e-6  # against standardized features, so an unidentifiable direction has a variance of 1e6
_MAX_UNPENALIZED_VARIANCE = 1e3
_MAX_CHECKED_WEIGHT_COUNT = 32  # diffuse weights of a network; each takes up to six passes over the rows
JITTERS = 10.0 ** np.arange(-13, 1, 2)  # relative to the diagonal; tried in order until the factorization succeeds
_QR_JITTERS = [1e-26, *JITTERS.tolist()]


@dataclass(frozen=True)
class Posterior:
    """The covariance of `parameters`, which are the last nodes of `theta`. Earlier nodes are treated as known.

    Attributes
    ----------
    prediction : Node
        The model's output, as a graph of `theta`.
    readout_features : Node or None
        The input of the readout, if the posterior covers only the readout.
    covariance_blocks : tuple of Covariance
        Per unit of `dispersion`: one for each target's readout weights, or else one for all parameters.
    residual_dof : float
        The residual degrees of freedom: the observation count minus the effective number of parameters.
    reduced_chi_square : float
        Pearson's statistic divided by `residual_dof`.
    is_unidentifiable : array of bool
        Whether the data fail to identify each parameter.
    unpenalized_error : Covariance or None
        For a small penalized readout, per unit of `dispersion`: the covariance without the penalty, plus the outer
        product of the penalty's bias.
    target_variances : TargetVariances or None
        Present if `covariance_blocks` includes the error of the targets' estimated weights.
    """

    prediction: Node
    theta: Array
    parameters: Sequence[Node]
    readout_features: Node | None
    covariance_blocks: tuple[Covariance, ...]
    dispersion: float
    residual_dof: float
    reduced_chi_square: float
    is_unidentifiable: Array
    unpenalized_error: Covariance | None = None
    target_variances: TargetVariances | None = None

    def iterate_designs(self, rows: InMemoryDataset, thread_pool: ThreadPool) -> Iterator[tuple[slice, int, int, Any]]:
        """Yield `(row_slice, output, block, design)`: the output's Jacobian with respect to the block's parameters."""
        size = len(self.covariance_blocks[0].factor)
        row_size = self.prediction.size * size
        if self.readout_features:
            row_size = max(count_nonzeros(self.readout_features), self.covariance_blocks[0].factor.shape[1])
        chunk_length = (
            len(rows) if get_untraced_reason([self.prediction]) else max(1, _CHUNK_ELEMENT_COUNT // (row_size + 1))
        )
        for chunk_index, chunk in enumerate(rows.iter_chunks(chunk_length)):
            row_slice = slice(chunk_index * chunk_length, chunk_index * chunk_length + len(chunk))
            if self.readout_features:
                design = _compute_readout_design(self.readout_features, self.theta, chunk)
                yield from ((row_slice, output, output, design) for output in range(len(self.covariance_blocks)))
            else:
                designs = compute_jacobian(self.prediction, self.parameters, self.theta, chunk, thread_pool)
                designs = designs[..., designs.shape[-1] - size :]
                yield from ((row_slice, output, 0, designs[:, output]) for output in range(designs.shape[1]))

    def compute_leverages(self, rows: InMemoryDataset, thread_pool: ThreadPool) -> Array:
        """Return the posterior variance of each row's outputs, per unit of dispersion."""
        variances = np.empty((len(rows), self.prediction.size))
        for row_slice, output, block, design in self.iterate_designs(rows, thread_pool):
            variances[row_slice, output] = self.covariance_blocks[block].compute_variances(design)
        return variances

    def compute_newton_changes(self, gradient: Array, rows: InMemoryDataset, thread_pool: ThreadPool) -> Array:
        """Return the linearized change of each row's outputs under a Newton step. `gradient` covers all of `theta`."""
        blocks = self.covariance_blocks
        covered_gradient = gradient[len(gradient) - len(blocks) * len(blocks[0].factor) :]
        steps = [-block.multiply_vector(covered_gradient[index :: len(blocks)]) for index, block in enumerate(blocks)]
        changes = np.empty((len(rows), self.prediction.size))
        for row_slice, output, block, design in self.iterate_designs(rows, thread_pool):
            changes[row_slice, output] = design @ steps[block]
        return changes

    def compute_covariance(self, values: Node) -> Array:
        """Return the covariance of a vector that is a function of `theta`, by the delta method.

        The variance is NaN for an entry that depends only on known parameters, and inf for an unidentifiable one.
        """
        return self.propagate_gradients(self._compute_gradients(values))

    def compute_stds(self) -> Array:
        """Return the standard deviation of each covered entry of `theta`, which is inf for an unidentifiable one."""
        variances = [self.dispersion * variance for variance in _interleave_variances(self.covariance_blocks).tolist()]
        return np.where(self.is_unidentifiable, np.inf, np.sqrt(variances))

    def propagate_gradients(self, gradients: Array) -> Array:
        """Return `compute_covariance` for the values with these gradients, `(values, size of parameters)`."""
        stride = len(self.covariance_blocks)
        with np.errstate(invalid="ignore", over="ignore"):
            terms = [
                block.propagate_covariance(gradients[:, i::stride]) for i, block in enumerate(self.covariance_blocks)
            ]
            unit_covariance = sum(terms[1:], terms[0])
            covariance = self.dispersion * unit_covariance
            if self.is_unidentifiable.any():
                variances = _interleave_variances(self.covariance_blocks)
                # A contrast can be identifiable although its terms are not, and their variances then cancel.
                limits = _CANCELLATION_RATIO * (gradients**2 @ np.nan_to_num(variances))
                is_contrast = unit_covariance.diagonal() < limits
                is_unidentifiable = gradients[:, self.is_unidentifiable].any(axis=1) & ~is_contrast
                np.fill_diagonal(covariance, np.where(is_unidentifiable, np.inf, covariance.diagonal()))
        is_covered = gradients.any(axis=1)
        return np.where(is_covered & is_covered[:, None], covariance, np.nan)

    def compute_weighting_factor(self, gradient: Array) -> float:
        """Return the ratio of the standard error of `gradient @ theta` to that for known weights of the targets."""
        if not (self.target_variances and (variance := self.target_variances.compute_terms(gradient).sum()) > 0):
            return 1.0
        return float(np.sqrt(self.covariance_blocks[0].compute_variances(gradient[None])[0] / variance))

    def compute_unpenalized_errors(self, values: Node) -> Array:
        """Return root mean square errors of `values` that include the penalty's bias, or zeros if that is unknown."""
        if self.unpenalized_error is None:
            return np.zeros(values.size)
        gradients = self._compute_gradients(values)
        variances = self.unpenalized_error.compute_variances(gradients)
        is_unidentifiable = variances > _MAX_UNPENALIZED_VARIANCE * np.sum(gradients**2, axis=1)
        return np.where(is_unidentifiable, np.inf, np.sqrt(self.dispersion * variances))

    def _compute_gradients(self, values: Node) -> Array:
        """Return the gradient of each entry of `values` with respect to `parameters`."""
        gradient = concatenate_flat(vjp(values, parameter("cotangent", values.shape), self.parameters))
        feeds = ({"theta": self.theta, "cotangent": cotangent} for cotangent in np.eye(values.size))
        return np.array([evaluate_row_invariant([gradient], feed)[0] for feed in feeds])


def compute_laplace_posterior(
    problem: Problem, result: SolverResult, copy_count: int = 1, *, is_sample: bool = False
) -> Posterior:
    """Return the posterior under `problem.likelihood`.

    If `is_sample`, `problem.rows` are weighted to represent the whole dataset, and the solver's matrix of all rows
    replaces theirs where it stored one. `copy_count` is the number of times that every observation is duplicated.
    """
    rows = problem.rows
    theta = result.theta
    parameters = _select_parameters(problem, result)
    covered = slice(parameters[0].attrs["start"] if parameters else problem.size, problem.size)
    penalty = result.penalty.select_span(covered)
    stored_hessian = _read_stored_hessian(problem, result) if is_sample else None
    pearson = compute_pearson_statistic(problem, theta) / copy_count
    features = None
    unpenalized_error = None
    uses_qr = False
    has_separate_outputs = problem.output_count == 1 or not problem.likelihood.is_categorical
    if (
        problem.readout
        and problem.readout.span == covered
        and has_separate_outputs
        and isinstance(rows, InMemoryDataset)
    ):
        features = problem.readout.features
        if stored_hessian is None:
            grams = _compute_readout_grams(problem, features, theta)
        else:
            stride = problem.output_count
            grams = [stored_hessian[output::stride, output::stride] for output in range(stride)]
        blocks, curvatures, model_dof = _invert_readout_hessians(grams, penalty)
    else:
        subproblem = problem
        if covered.start:
            subproblem = replace(
                problem,
                parameters=parameters,
                lower=problem.lower[covered],
                upper=problem.upper[covered],
                is_well_scaled=problem.is_well_scaled[covered],
            )
        curvature = None if stored_hessian is None else GramMatrix(stored_hessian.toarray())
        # Centers, widths and knots have no penalty. Without a prior, their linearization diverges outside the data.
        priors: Array | float = 0.0
        if problem.readout:
            is_hidden = np.arange(problem.size) < problem.readout.span.start
            needs_prior = (is_hidden & problem.is_well_scaled)[covered] & (penalty.diagonal == 0)
            priors = needs_prior * pearson * copy_count / (rows.observation_count * problem.output_count)
        blocks, curvatures, model_dof, uses_qr = _invert_hessian(subproblem, theta, penalty, curvature, priors)
    residual_dof = rows.observation_count * problem.targets_per_row / copy_count - model_dof
    residual_dof = residual_dof if residual_dof > MIN_RESIDUAL_DOF else 0.0
    dispersion = problem.likelihood.estimate_dispersion(pearson, residual_dof) * copy_count
    is_small = len(curvatures) <= min(_MAX_UNPENALIZED_SIZE, rows.observation_count / copy_count)
    if features and problem.output_count == 1 and is_small and penalty.strengths.any() and 0 < dispersion < np.inf:
        unpenalized_error = _estimate_unpenalized_error(grams[0], penalty.compute_gradient(theta[covered]), dispersion)
    variances = _interleave_variances(blocks)
    is_collinear = variances * curvatures > MAX_VARIANCE_INFLATION
    if uses_qr and is_collinear.any() and not problem.untraced_reason:
        is_collinear &= ~_find_resolved(problem, theta, covered, blocks[0], curvatures, dispersion)
    is_unidentifiable = is_collinear | _find_diffuse(problem, theta, covered, variances, curvatures, dispersion)
    is_unidentifiable |= curvatures == 0  # its variance is only that of a prior
    reduced_chi_square = pearson / residual_dof if residual_dof else np.inf
    return Posterior(
        problem.prediction,
        theta,
        parameters,
        features,
        blocks,
        dispersion,
        residual_dof,
        reduced_chi_square,
        is_unidentifiable,
        unpenalized_error,
    )


def _interleave_variances(blocks: Sequence[Covariance]) -> Array:
    """Return the variances of all blocks in the order of `theta`."""
    return blocks[0].variances if len(blocks) == 1 else np.array([block.variances for block in blocks]).T.ravel()


def _read_stored_hessian(problem: Problem, result: SolverResult) -> sparse.csr_array | None:
    """Return the Gauss-Newton matrix of all rows that the solver stored for `partial_fit`, if it is exact."""
    state = result.partial_fit_state
    if problem.likelihood.is_robust or problem.likelihood.is_custom:
        return None
    if result.report.solver == "linear" and state.normal_equations is not None:
        gram = state.normal_equations[: -problem.output_count, : -problem.output_count]
        gram = np.tril(gram) + np.tril(gram, -1).T
        target_weights = problem.likelihood.get_target_weights() or np.ones(problem.output_count)
        return sparse.csr_array(sparse.kron(sparse.csr_array(gram), np.diag(target_weights)))
    covers_all = not problem.is_network and problem.size <= MAX_NETWORK_PARAMETER_COUNT
    if result.report.solver == "lm" and covers_all and (quadratic := state.get_quadratic()) is not None:
        return sparse.csr_array(quadratic[:-1, :-1])
    return None


def _find_resolved(
    problem: Problem, theta: Array, covered: slice, covariance: Covariance, curvatures: Array, dispersion: float
) -> Array:
    """Return a mask of the parameters `theta[covered]` whose variance from QR is valid despite a high inflation.

    An input far from zero, such as epoch seconds, inflates the variances of a slope and an intercept, or of a
    frequency and a phase. So does a degenerate optimum, but there the errors exceed both the values and the range
    over which the model is linear.
    """
    variances = covariance.variances
    inflations = variances * curvatures
    has_full_rank = bool(inflations.max() < _MAX_FULL_RANK_INFLATION)
    if is_linear_in_parameters(problem.prediction):
        return np.asarray(has_full_rank | (inflations <= _MAX_QR_VARIANCE_INFLATION))
    if not (has_full_rank and dispersion < np.inf):
        return np.zeros(len(variances), bool)
    is_resolved = dispersion * variances < theta[covered] ** 2
    for index in np.flatnonzero(~is_resolved & (inflations > MAX_VARIANCE_INFLATION)):
        step = np.zeros(problem.size)
        step[covered] = covariance.factor @ covariance.factor[index] * np.sqrt(dispersion / variances[index])
        is_resolved[index] = _is_linear_along(problem, theta, step)
    return np.asarray(is_resolved)


def _find_diffuse(
    problem: Problem, theta: Array, covered: slice, variances: Array, curvatures: Array, dispersion: float
) -> Array:
    """Return a mask of the parameters `theta[covered]` that have almost no effect on the output."""
    is_diffuse = variances > 10 * MAX_VARIANCE_INFLATION * np.maximum(1, theta[covered] ** 2)
    diffuse_count = np.count_nonzero(is_diffuse)
    if not diffuse_count or (problem.is_network and diffuse_count > _MAX_CHECKED_WEIGHT_COUNT):
        return np.asarray(is_diffuse)
    # A large variance may only reflect the parameter's unit. It is valid if the model is linear over that range.
    # Where sigma spans many decades, the weighted noise is far below one, and the relevant range shrinks with it.
    scales = (1.0, np.sqrt(dispersion)) if 0 < dispersion < 1 else (1.0,)
    for index in np.flatnonzero(is_diffuse & (curvatures > 0)):
        step = np.zeros(problem.size)
        step[covered.start + index] = curvatures[index] ** -0.5
        is_diffuse[index] = not any(_is_linear_along(problem, theta, scale * step) for scale in scales)
    return np.asarray(is_diffuse)


def _is_linear_along(problem: Problem, theta: Array, step: Array) -> bool:
    """Return whether the output's second difference over `theta ± step` is small relative to its first."""
    rows = draw_retained_sample(problem.rows)
    backward, center, forward = (
        run_once([problem.prediction], {"theta": theta + k * step}, rows)[0] for k in (-1, 0, 1)
    )
    return bool(np.abs(forward - 2 * center + backward).max() < np.abs(forward - backward).max() / 4)


def _select_parameters(problem: Problem, result: SolverResult) -> tuple[Node, ...]:
    """Return the parameter nodes that the solver optimized or, of a large network, those of its last layers."""
    starts = [node.attrs["start"] for node in problem.parameters]
    # Without a readout, the last two nodes are the weights and biases of a last layer.
    first_start = problem.readout.span.start if problem.readout else min(starts[-2:], default=0)
    if not (problem.readout and result.report.solver == "linear"):
        first_start = min(first_start, problem.size - MAX_NETWORK_PARAMETER_COUNT)
    return tuple(node for node, start in zip(problem.parameters, starts, strict=True) if start >= first_start)


def _compute_readout_design(features: Node, theta: Array, rows: InMemoryDataset) -> Any:
    """Return the readout's features and a column of ones: a sparse matrix if most entries are zero."""
    row = concatenate_flat([features, constant([1.0])])
    if 4 * count_nonzeros(row) > row.size:
        return run_once([as_per_row(row)], {"theta": theta}, rows)[0]
    values, columns = run_once([as_per_row(node) for node in get_nonzeros(row)], {"theta": theta}, rows)
    return build_sparse_matrix(values, columns, row.size)


def _compute_readout_grams(problem: Problem, features: Node, theta: Array) -> list[sparse.csr_array]:
    """Return the Gauss-Newton matrix of each target's readout."""
    assert isinstance(problem.rows, InMemoryDataset)
    design = _compute_readout_design(features, theta, problem.rows)
    curvature = as_per_row(
        problem.row_weight * problem.likelihood.compute_hessian_diagonal(problem.prediction, problem.target)
    )
    (weights,) = run_once([curvature], {"theta": theta}, problem.rows)
    grams: list[sparse.csr_array] = []
    for output in range(problem.output_count):
        is_same = output > 0 and np.array_equal(weights[:, output], weights[:, output - 1])
        grams.append(grams[-1] if is_same else sparse.csr_array(design.T @ (design * weights[:, [output]])))
    return grams


def _invert_readout_hessians(
    grams: Sequence[sparse.csr_array], penalty: Penalty
) -> tuple[tuple[Covariance, ...], Array, float]:
    """Return each target's covariance, the Hessian's diagonal and the effective number of parameters."""
    penalty_matrix = penalty.to_sparse()
    blocks = []
    diagonals = []
    model_dof = 0.0
    for output, gram in enumerate(grams):
        precision = gram + penalty_matrix[output :: len(grams), output :: len(grams)]
        diagonal = precision.diagonal()
        for jitter in JITTERS:
            try:
                block = invert_precision(precision + sparse.diags_array(jitter * diagonal + (diagonal == 0)))
                model_dof += block.compute_trace(gram)
                break
            except LinAlgError:
                block = Covariance.from_diagonal(np.full(len(diagonal), np.inf))
        blocks.append(block)
        diagonals.append(diagonal)
    return tuple(blocks), np.stack(diagonals, axis=1).ravel(), model_dof


def _estimate_unpenalized_error(
    gram: sparse.csr_array, penalty_gradient: Array, dispersion: float
) -> Covariance | None:
    """Return `Posterior.unpenalized_error`. One Newton step without the penalty estimates the bias."""
    try:
        factor = invert_precision(gram + _UNPENALIZED_RIDGE * sparse.eye_array(len(penalty_gradient))).factor
    except LinAlgError:
        return None
    bias = factor @ (factor.T @ penalty_gradient) / np.sqrt(dispersion)
    return Covariance.from_factor(np.column_stack([factor, bias]))


def _invert_hessian(
    problem: Problem, theta: Array, penalty: Penalty, curvature: Curvature | None, priors: Array | float
) -> tuple[tuple[Covariance], Array, float, bool]:
    """Return the covariance, the Hessian's diagonal, the effective parameter count and whether it has QR's accuracy.

    `curvature` replaces that of the problem's rows, and `priors` are precisions that are added to the penalty's.
    """
    if not problem.size:
        return (Covariance.from_diagonal(np.zeros(0)),), np.zeros(0), 0.0, False
    if problem.size > MAX_DENSE_SIZE:
        diagonal = _compute_gauss_newton_diagonal(problem, theta)
        precisions = diagonal + penalty.diagonal + (diagonal == 0)
        model_dof = min(np.sum(diagonal / precisions), problem.residual_count / 2)
        return (Covariance.from_diagonal(1 / precisions),), precisions, model_dof, False
    if not curvature and (linearization := find_linearization(problem, theta)):
        curvature = linearization.curvature
    curvature = curvature or problem.compute_curvature(
        theta, penalty.is_diagonal and problem.residual_count >= problem.size
    )
    diagonal = curvature.diagonal + penalty.diagonal
    # A parameter with zero curvature gets a prior: of unit variance if it is well scaled, and otherwise diffuse.
    is_flat = diagonal == 0
    prior_precisions = np.where(problem.is_well_scaled, is_flat + priors, is_flat * 1e-40)
    for jitter in _QR_JITTERS if isinstance(curvature, JacobianMatrix) else JITTERS:
        damping = jitter * diagonal + prior_precisions
        try:
            factorization = curvature.factorize(penalty, damping)
        except LinAlgError:
            continue
        covariance = Covariance.from_factor(np.ascontiguousarray(lapack.dtrtri(factorization.upper)[0]))
        prior_dof = covariance.variances @ damping
        penalty_dof = penalty.strengths @ factorization.compute_traces() if len(penalty.row) else 0.0
        return (covariance,), diagonal, problem.size - float(prior_dof + penalty_dof), jitter < JITTERS[0]
    return (Covariance.from_diagonal(np.full(problem.size, np.inf)),), np.ones(problem.size), problem.size, False


def _compute_gauss_newton_diagonal(problem: Problem, theta: Array) -> Array:
    prediction = problem.prediction
    gradients = build_row_gradients(prediction, as_per_row(constant(np.ones(prediction.shape))), problem.parameters)
    return problem.run_graph(
        "diagonal", lambda: [sum_over_rows(problem.row_weight * gradients * gradients)], theta=theta
    )[0]


def compute_pearson_statistic(problem: Problem, theta: Array) -> float:
    """Return the sum of squared residuals, each divided by the likelihood's variance function."""
    if linearization := find_linearization(problem, theta):
        return linearization.square_sum
    score = problem.likelihood.compute_gradient(problem.prediction, problem.target)
    squares = multiply_no_nan(
        score, score / problem.likelihood.compute_hessian_diagonal(problem.prediction, problem.target)
    )
    return float(
        problem.run_graph("pearson", lambda: [sum_over_rows(problem.row_weight * sum_over(squares))], theta=theta)[
            0
        ].item()
    )
