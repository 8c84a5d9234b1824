"""Penalized linear least squares for the readout, with the features' parameters fixed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import add
from typing import Any, NoReturn

import numpy as np
from numpy.linalg import LinAlgError
from scipy import linalg, sparse

from phifit.graph.callback import get_untraced_reason
from phifit.graph.elementwise import sqrt
from phifit.graph.layout import concatenate_flat
from phifit.graph.node import Array, Node, as_per_row, constant
from phifit.graph.products import compute_sparse_gram, gram, is_sparse
from phifit.graph.sparse import count_nonzeros, get_nonzeros
from phifit.graph.traversal import substitute_nodes
from phifit.records import replace_fields
from phifit.solvers.block_jacobi import BlockJacobiMatrix
from phifit.solvers.curvature import (
    FIXED_PRECISION,
    Curvature,
    Factorization,
    GramMatrix,
    JacobianMatrix,
    SparseGramMatrix,
    compute_r_factor,
)
from phifit.solvers.loop import SolverLoop, Termination, TerminationReason
from phifit.solvers.marginal_likelihood import (
    ObservationModel,
    propose_shared_slopes,
    score_slope_penalty,
)
from phifit.solvers.options import SolverOptions
from phifit.solvers.penalty import GroupKind, Penalty
from phifit.solvers.penalty_tuning import tune_penalty
from phifit.solvers.problem import Problem

_MAX_CONDITION_NUMBER = 1e9  # beyond it the normal equations lose digits that QR keeps
_MIN_DIAGONAL = 1e-18  # per unit of weight; a column with a smaller sum of squares is rounding error
_CHUNK_VALUE_COUNT = 1 << 20
_MAX_STORED_ENTRY_COUNT = 1 << 20  # of the normal equations that `fit` stores for a later `partial_fit`
_MIN_ROWS_TO_APPROXIMATE = 5  # for each weight; on fewer rows, terms are too correlated by chance
_JITTER = 1e-14


def solve(problem: Problem, theta: Array, penalty: Penalty, options: SolverOptions, loop: SolverLoop) -> NoReturn:
    """Solve for each target with separate penalty strengths, as if it were fitted alone."""
    assert problem.readout
    indexes = np.arange(problem.size)[problem.readout.span].reshape(-1, problem.output_count).T
    penalties = [penalty.select_parameters(index) for index in indexes]
    system = _LeastSquaresSystem(problem, theta, indexes, penalties[0], loop)
    theta = theta.copy()
    loss = 0.0
    timeout = None
    for target, index in enumerate(indexes):
        fixed_count = int(np.count_nonzero(problem.is_fixed[index]))
        observations = ObservationModel.from_problem(problem, system.total_weight)
        observations = replace_fields(observations, output_count=1, fixed_count=fixed_count)
        initial = tuned = penalties[target]
        is_unshrunk = initial.find_unshrunk_groups(observations.effective_count, 1)
        is_unshrunk &= (initial.kinds == GroupKind.PARAMETRIC.value) & initial.is_tunable
        try:
            for tuned in _choose_penalty(system, observations, initial, is_unshrunk, target):  # noqa: B007
                loop.check_limits()
        except Termination as termination:
            timeout = Termination(termination.reason, "ran out of time for tuning its penalty")
        theta[index] = system.solve(tuned, target)
        penalties[target] = tuned.replace_strengths(np.where(is_unshrunk, 0.0, tuned.strengths))
        loss += system.compute_loss(theta[index], target) + tuned(theta[index])
    loop.record_iteration(theta, loss / system.total_weight, penalty.replace_groups(penalties, list(indexes)))
    # A model file stores the normal equations only once a batch has been added.
    loop.partial_fit_state.step_count += loop.is_streaming
    raise timeout or Termination(TerminationReason.SOLVED, system.method)


def _choose_penalty(
    system: _LeastSquaresSystem, observations: ObservationModel, penalty: Penalty, is_unshrunk: Array, target: int
) -> Iterator[Penalty]:
    """Yield the best penalty so far after each update. A wide table is also tuned with shared slopes."""
    exact = _TargetSystem(system, target, system.curvature)
    separate = penalty
    if approximation := system.approximate_curvature(penalty):  # it leaves few updates to the exact matrix
        for separate in tune_penalty(replace(exact, curvature=approximation), observations, penalty, is_unshrunk):
            yield separate
        penalty = separate
    for separate in tune_penalty(exact, observations, penalty, is_unshrunk):
        yield separate
    if (initial := propose_shared_slopes(observations, separate)) is None:
        return
    shared = initial
    for shared in tune_penalty(exact, observations, initial, is_unshrunk):  # noqa: B007
        yield separate
    with suppress(LinAlgError):
        scores = [_score_penalty(system, observations, candidate, target) for candidate in (separate, shared)]
        if scores[1] < scores[0]:
            yield shared


def _score_penalty(system: _LeastSquaresSystem, observations: ObservationModel, penalty: Penalty, target: int) -> float:
    factor, weights = system.factorize_and_solve(penalty, target)
    return score_slope_penalty(observations, penalty, factor, system.compute_loss(weights, target) + penalty(weights))


@dataclass(frozen=True)
class _TargetSystem:
    """One target's part of `system`, whose matrix is represented by `curvature`."""

    system: _LeastSquaresSystem
    target: int
    curvature: Curvature

    @property
    def total_weight(self) -> float:
        return self.system.total_weight

    def compute_loss(self, weights: Array) -> float:
        return self.system.compute_loss(weights, self.target)

    def factorize_and_solve(self, penalty: Penalty) -> tuple[Factorization, Array]:
        return self.system.factorize_and_solve(penalty, self.target, curvature=self.curvature)


class _LeastSquaresSystem:
    """Least squares on the augmented rows `[features, 1, targets]`. The last weight is the intercept.

    `indexes` has a row for each target, with the indexes of its weights in `theta`.
    """

    def __init__(self, problem: Problem, theta: Array, indexes: Array, penalty: Penalty, loop: SolverLoop) -> None:
        assert problem.readout
        state = loop.partial_fit_state
        self.size = penalty.size
        self.total_weight = state.total_weight + problem.total_weight
        self.method = "by Cholesky factorisation"
        self._problem = problem
        self._theta = theta
        self._augmented_row = concatenate_flat([problem.readout.features, constant([1.0]), _subtract_anchor(problem)])
        self._has_all_rows = state.normal_equations is None
        self._is_fixed = problem.is_fixed[indexes]
        self._fixed_weights = np.where(self._is_fixed, theta[indexes], 0.0)
        can_center = not (loop.is_streaming or self._is_fixed[:, -1].any())
        self._is_underdetermined = len(problem.rows) < self.size - 1 and penalty.is_diagonal and can_center
        self._jitter = np.zeros(self.size)
        self._gram: Any
        if self._is_underdetermined:
            rows = problem.run_graph("rows", self._build_weighted_rows, dtype="float64", theta=theta)[0]
            intercept_column = rows[:, self.size - 1 : self.size]
            self._means = intercept_column[:, 0] @ rows / problem.total_weight
            self._centered_rows = rows = rows - intercept_column * self._means
            self._jitter[-1] = 1.0  # centering has eliminated the intercept
            self.curvature: Curvature = JacobianMatrix(np.ascontiguousarray(rows[:, : self.size]))
            self._target_products = rows[:, self.size :].T @ rows
        elif self._is_sparse_cheaper() and not loop.is_streaming:
            self._gram = self._compute_sparse_gram()
            self.curvature = SparseGramMatrix(self._gram[: self.size, : self.size])
            self._target_products = self._gram[self.size :].toarray()
        else:
            (batch_gram,) = problem.run_graph(
                "moments", lambda: [gram(self._augmented_row, sqrt(problem.row_weight))], dtype="float64", theta=theta
            )
            self._gram = batch_gram if state.normal_equations is None else batch_gram + state.normal_equations
            should_store = loop.is_streaming or self._gram.size <= _MAX_STORED_ENTRY_COUNT
            if np.isfinite(batch_gram.diagonal()).all() and should_store:
                state.normal_equations = self._gram
            self.curvature = _build_curvature(self._gram[: self.size, : self.size], is_sparse(self._augmented_row))
            self._target_products = self._gram[self.size :]
        if not np.isfinite(self.curvature.diagonal).all():
            raise ValueError("The features are not finite on all rows. Check the formula's domain.")
        if penalty.is_tunable:  # a null space shared by the rows and the penalty must not stop the tuning
            self._jitter += _JITTER * self.curvature.diagonal

    def approximate_curvature(self, penalty: Penalty) -> Curvature | None:
        """Return a cheaper matrix for the first updates of the penalty, if there are many rows and several terms."""
        has_many_rows = len(self._problem.rows) >= _MIN_ROWS_TO_APPROXIMATE * self.size
        if penalty.is_tunable and has_many_rows and isinstance(self.curvature, GramMatrix) and not self._is_fixed.any():
            return BlockJacobiMatrix.from_gram(self.curvature, penalty)
        return None

    def _is_sparse_cheaper(self) -> bool:
        """Return whether a dense Gram matrix would cost more than the products of each row's nonzeros."""
        width = self._augmented_row.size
        entry_count = width**2
        product_count = count_nonzeros(self._augmented_row) ** 2 * max(len(self._problem.rows), 3 * width)
        return entry_count > _MAX_STORED_ENTRY_COUNT and entry_count > product_count / 2

    def _compute_sparse_gram(self) -> sparse.csc_array:
        problem = self._problem
        values, index = get_nonzeros(self._augmented_row)
        entries = problem.get_reduction(
            "nonzeros", lambda: [values * sqrt(problem.row_weight), as_per_row(index)], "float64"
        )
        chunk_length = _CHUNK_VALUE_COUNT // count_nonzeros(self._augmented_row)
        compute_gram = partial(compute_sparse_gram, width=self._augmented_row.size)
        return entries.map_reduce(
            {"theta": self._theta}, problem.rows, problem.thread_pool, chunk_length, compute_gram, add
        ).tocsc()

    def _build_weighted_rows(self) -> list[Node]:
        return [self._augmented_row * sqrt(self._problem.row_weight)]

    def _get_normal_rhs(self, target: int) -> Array:
        return np.asarray(self._target_products[target, : self.size])

    def compute_loss(self, weights: Array, target: int) -> float:
        squares = self._target_products[target, self.size + target] + self.curvature.compute_quadratic_form(weights)
        return max(0.0, float(0.5 * squares - weights @ self._get_normal_rhs(target)))

    def factorize_and_solve(
        self, penalty: Penalty, target: int, damping: Array | float = 0.0, curvature: Curvature | None = None
    ) -> tuple[Factorization, Array]:
        """Return the factorized normal equations, with `damping` added to their diagonal, and their solution."""
        precision = FIXED_PRECISION * self.total_weight * self._is_fixed[target]
        factor = (curvature or self.curvature).factorize(penalty, self._jitter + damping + precision)
        return factor, factor.solve(self._get_normal_rhs(target) + precision * self._fixed_weights[target])

    def solve(self, penalty: Penalty, target: int) -> Array:
        """Return the weights of `target`, by Cholesky factorization unless the system is ill-conditioned."""
        diagonal = self.curvature.diagonal + penalty.diagonal
        is_unused = diagonal == 0
        try:
            factor, weights = self.factorize_and_solve(penalty, target, is_unused * self.total_weight)
            # Such a penalty dominates rounding error, however collinear the columns are.
            min_strength = 0 if penalty.is_tunable else diagonal.sum() / _MAX_CONDITION_NUMBER
            is_well_conditioned = penalty.diagonal[:-1].min() > min_strength or (
                diagonal[~is_unused].min() > _MIN_DIAGONAL * self.total_weight
                and factor.estimate_condition_number() < _MAX_CONDITION_NUMBER
            )
        except LinAlgError:
            is_well_conditioned = False
        if not is_well_conditioned:
            weights = self._solve_minimum_norm(penalty, target)
        weights = np.where(self._is_fixed[target] | is_unused, self._fixed_weights[target], weights)
        if self._is_underdetermined:
            weights[-1] = self._means[self.size + target] - self._means[: self.size - 1] @ weights[:-1]
        return weights

    @cached_property
    def _gram_sqrt(self) -> tuple[Array, float]:
        """R such that `RᵀR` is the Gram matrix of `[1, features, targets]`, and the relative accuracy of R."""
        problem = self._problem
        row = self._augmented_row
        column_order = np.r_[self.size - 1, : self.size - 1, self.size : row.size]
        if self._is_underdetermined:
            return np.vstack([np.eye(1, row.size), self._centered_rows[:, column_order]]), 1e-13
        if self._has_all_rows and not is_sparse(row):
            self.method = "by QR factorisation"
            reduction = problem.get_reduction("rows", self._build_weighted_rows, "float64")
            chunk_length = (
                len(problem.rows) if get_untraced_reason([row]) else max(4 * row.size, _CHUNK_VALUE_COUNT // row.size)
            )
            factorize = partial(_factorize_chunk, column_order)
            inputs = {"theta": self._theta}
            return reduction.map_reduce(
                inputs, problem.rows, problem.thread_pool, chunk_length, factorize, _merge_r_factors
            ), 1e-12
        self.method = "by eigendecomposition"
        values, vectors = linalg.eigh(self._gram.toarray() if sparse.issparse(self._gram) else self._gram)
        return compute_r_factor((vectors * np.sqrt(np.maximum(values, 0))).T[:, column_order]), 1e-6

    def _solve_minimum_norm(self, penalty: Penalty, target: int) -> Array:
        """Return the least-squares solution of minimum norm. The norm excludes the intercept."""
        root, accuracy = self._gram_sqrt
        feature_count = self.size - 1
        is_fixed = self._is_fixed[target]
        fixed_weights = self._fixed_weights[target]
        equations = root if is_fixed[-1] else root[1:]  # a free intercept solves the first
        matrix = equations[:, 1 : self.size]
        rhs = equations[:, self.size + target] - equations[:, 0] * fixed_weights[-1]
        if len(penalty.row):
            values, vectors = linalg.eigh(penalty.to_sparse().toarray()[:feature_count, :feature_count])
            matrix = np.vstack([matrix, (vectors * np.sqrt(np.maximum(values, 0))).T])
            rhs = np.r_[rhs, np.zeros(feature_count)]
        rhs = rhs - matrix @ fixed_weights[:-1]
        left, singular_values, right = np.linalg.svd(matrix * ~is_fixed[:-1], full_matrices=False)
        is_nonzero = singular_values > accuracy * np.sqrt(max(self.total_weight, self.curvature.diagonal.max()))
        weights = (rhs @ left[:, is_nonzero] / singular_values[is_nonzero]) @ right[is_nonzero] + fixed_weights[:-1]
        return np.append(weights, (root[0, self.size + target] - root[0, 1 : self.size] @ weights) / root[0, 0])


def _subtract_anchor(problem: Problem) -> Node:
    """Return the target less the output of any pretrained readout, from which the parameters are offsets."""
    if not problem.is_anchored:
        return problem.target
    zero_offsets = {node: constant(np.zeros(node.shape)) for node in problem.parameters[-2:]}
    return problem.target - substitute_nodes([problem.prediction], zero_offsets)[0]


def _factorize_chunk(column_order: Array, rows: Array) -> Array:
    return compute_r_factor(rows[:, column_order])


def _merge_r_factors(first: Array, second: Array) -> Array:
    return compute_r_factor(np.vstack([first, second]))


def _build_curvature(lower: Array, has_sparse_rows: bool) -> Curvature:
    if has_sparse_rows and len(lower) > 200 and np.count_nonzero(lower) < 0.05 * lower.size:
        sparse_lower = sparse.tril(sparse.coo_array(lower))
        return SparseGramMatrix((sparse_lower + sparse.tril(sparse_lower, -1).T).tocsc())
    return GramMatrix(np.ascontiguousarray(lower))
