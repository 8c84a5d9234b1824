"""The entry point of the solvers: `build_problem` from a graph and rows, and `solve_problem` to solve it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.engine.ode.primitives import require_solutions
from phifit.engine.program import Executor, choose_executor, require_traced
from phifit.graph.callback import get_untraced_reason
from phifit.graph.node import PARAMETER, Array, Node
from phifit.graph.traversal import sort_topologically
from phifit.solvers import small_fit
from phifit.solvers.device_selection import CPU_NOTE, is_faster_on_gpu
from phifit.solvers.finite_differences import FiniteDifferenceProblem
from phifit.solvers.likelihoods import Likelihood, SquaredLoss
from phifit.solvers.loop import Deadline, IterationObserver, Report, SolverLoop, Termination, TerminationReason
from phifit.solvers.multistart import StartProposer, iterate_starts
from phifit.solvers.options import SolverOptions
from phifit.solvers.partial_fit_state import PartialFitState
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.progress import ProgressBar
from phifit.solvers.resumption import is_resumable, make_resumable
from phifit.solvers.selection import SOLVERS, choose_dtype, choose_max_iter, choose_solver, find_incompatibility

_DEFAULT_LIKELIHOOD = SquaredLoss()
_DEFAULT_OPTIONS = SolverOptions()


class NonFiniteModelError(ValueError):
    """The loss is not finite at the initial parameters."""


@dataclass(frozen=True)
class SolverResult:
    """The outcome of `solve_problem`.

    Attributes
    ----------
    penalty : Penalty
        The penalty under which `theta` was fitted.
    partial_fit_state : PartialFitState
        The state from which a next batch continues.
    score : float
        The negative log marginal likelihood up to a constant, if it selected `theta`, and otherwise inf.
    """

    theta: Array
    penalty: Penalty
    report: Report
    partial_fit_state: PartialFitState
    score: float = math.inf


def build_problem(
    prediction: Node,
    target: Node,
    rows: Dataset,
    likelihood: Likelihood = _DEFAULT_LIKELIHOOD,
    *,
    parameters: Sequence[Node] | None = None,
    lower: ArrayLike = -math.inf,
    upper: ArrayLike = math.inf,
    is_well_scaled: ArrayLike = False,
    **fields: Any,
) -> Problem:
    """Return the problem of fitting `prediction` to `target` on `rows`.

    `parameters` defaults to the graph's parameter nodes, which must tile the flat input "theta". `lower`, `upper` and
    `is_well_scaled` are broadcast to its size, and `fields` are further fields of `Problem`.
    """
    if parameters is None:
        nodes = (node for node in sort_topologically([prediction]) if node.op is PARAMETER)
        parameters = sorted(nodes, key=lambda node: node.attrs["start"])
    size = sum(node.size for node in parameters)
    problem_type = FiniteDifferenceProblem if get_untraced_reason([prediction]) else Problem
    return problem_type(
        prediction,
        target,
        likelihood,
        parameters,
        np.full(size, lower, float),
        np.full(size, upper, float),
        np.full(size, is_well_scaled, bool),
        rows,
        choose_executor([prediction], len(rows)),
        **fields,
    )


def solve_problem(
    problem: Problem,
    theta: Array,
    options: SolverOptions = _DEFAULT_OPTIONS,
    *,
    rng: np.random.Generator | None = None,
    deadline: Deadline | None = None,
    partial_fit_state: PartialFitState | None = None,
    validation_rows: InMemoryDataset | None = None,
    score_validation_rows: Callable[[Array, InMemoryDataset], float] | None = None,
    propose_start: StartProposer | None = None,
    observer: IterationObserver | None = None,
) -> SolverResult:
    """Minimize the problem's loss plus its penalty, from the initial parameters `theta`.

    Parameters
    ----------
    problem : Problem
        The parameters that it marks as `fixed` keep their values in `theta`.
    theta : array of shape (problem.size,)
    options : SolverOptions
    rng : Generator, optional
        For minibatches. The default has the seed 0.
    deadline : Deadline, optional
        A time limit shared with other fits. Ctrl-C is then stored in it instead of raised.
    partial_fit_state : PartialFitState, optional
        The state stored by earlier batches, if the problem's rows are one batch of a stream. It is updated in place.
    validation_rows : Rows, optional
        Their loss selects the best parameters, and stops the solver early.
    score_validation_rows : callable, optional
        Maps the parameters and `validation_rows` to their total loss, in place of `problem.compute_loss`.
    propose_start : callable, optional
        Maps a network's fitted parameters to initial values for one more run and their gain, or to None.
    observer : IterationObserver, optional
        Is notified of each iteration, and may stop the fit.

    Returns
    -------
    SolverResult
    """
    theta = _validate_initial_theta(problem, theta)
    problem, report = _configure_problem(problem, options, partial_fit_state)
    is_streaming = partial_fit_state is not None
    max_iter = None if is_streaming else options.max_iter
    max_iter = max_iter or choose_max_iter(problem, report.solver, options.batch_size, is_streaming=is_streaming)

    def compute_validation_loss(theta: Array) -> float:
        assert validation_rows
        return (score_validation_rows or problem.compute_loss)(theta, validation_rows) / validation_rows.total_weight

    loop = SolverLoop(
        report,
        theta,
        max_iter,
        deadline or Deadline(None),
        ProgressBar(options.verbose, report.solver, max_iter),
        rng or np.random.default_rng(0),
        partial_fit_state,
        compute_validation_loss if validation_rows else None,
    )
    loop.observer = observer
    is_small_fit = not observer and small_fit.is_small_fit(problem, options, loop)
    solve = small_fit.solve if is_small_fit else SOLVERS[report.solver]
    # These solvers stop before their first iteration if the loss is not finite, which saves a pass to test it.
    detects_nonfinite_loss = is_small_fit or (
        report.solver == "lm" and problem.is_expansion_cheap and not (problem.readout or options.checkpoint)
    )
    if not detects_nonfinite_loss:
        _require_finite_loss(problem, theta)
        if options.checkpoint and is_resumable(problem, options, loop):
            solve = make_resumable(solve, options.checkpoint, problem, theta, options, loop)
    try:
        with loop.progress_bar, np.errstate(all="ignore"):
            for start, penalty in iterate_starts(problem, theta, options, loop, propose_start):
                try:
                    solve(problem, start, penalty, options, loop)
                except Termination as termination:
                    loop.finish_run(termination)
    except KeyboardInterrupt as interrupt:
        if deadline is None:
            raise
        deadline.interrupt = interrupt
        loop.report_termination(Termination(TerminationReason.INTERRUPTED, "by Ctrl-C"))
    if detects_nonfinite_loss and not report.history:
        _require_finite_loss(problem, theta)
    report.l2 = loop.partial_fit_state.penalty_strengths = loop.best_penalty.strengths
    report.seconds = loop.deadline.elapsed_seconds
    loop.partial_fit_state.total_weight += problem.total_weight
    # Single precision rounds the fixed parameters too.
    theta = np.where(problem.is_fixed, theta, loop.best_theta) if problem.fixed_count else loop.best_theta.astype(float)
    return SolverResult(theta, loop.best_penalty, report, loop.partial_fit_state, loop.best_score)


def _validate_initial_theta(problem: Problem, theta: Array) -> Array:
    """Return `theta` as floats within the problem's bounds."""
    theta = np.asarray(theta, float)
    if theta.shape != (problem.size,):
        raise ValueError(f"theta must have the shape ({problem.size},), got {theta.shape}.")
    return np.clip(theta, *problem.get_bounds(theta)) if problem.is_bounded else theta


def _configure_problem(
    problem: Problem, options: SolverOptions, state: PartialFitState | None
) -> tuple[Problem, Report]:
    """Choose the solver, the precision and the executor. Return the problem for them, and a report that names them."""
    untraced_reason = problem.untraced_reason
    if options.gpu:
        require_traced(untraced_reason)
    solver, rationale = choose_solver(problem, options.solver, state)
    if incompatibility := find_incompatibility(problem, solver, state):
        raise ValueError(f"The solver {solver!r} cannot fit this model: {incompatibility}.")
    dtype = choose_dtype(problem, solver, options.dtype)
    uses_gpu = options.gpu and not problem.has_ode and is_faster_on_gpu(problem, solver, options.batch_size)
    executor: Executor = "cuda" if uses_gpu else "native" if solver == "adam" else problem.executor
    if (dtype, executor) != (problem.dtype, problem.executor):
        problem = replace(problem, dtype=dtype, executor=executor)

    report = Report(solver, rationale, executor, dtype)
    if options.gpu and not uses_gpu:
        report.notes.append(CPU_NOTE)
    if untraced_reason:
        report.notes.append(f"{untraced_reason}. It is fitted by finite differences in NumPy.")
    if solver == "linear" and not problem.is_convex:
        report.notes.append("The linear solver leaves the features' parameters at their initial values.")
    return problem, report


def _require_finite_loss(problem: Problem, theta: Array) -> None:
    """Raise a ValueError that names the worst row if a formula's loss is not finite at `theta`."""
    is_bounded_network = problem.size and problem.is_all_well_scaled and not problem.has_ode
    if is_bounded_network or math.isfinite(problem.compute_loss(theta)):
        return
    rows = problem.rows
    if problem.has_ode:
        sample = rows.load_rows(rows.max_rows_in_memory, np.random.default_rng(0)).materialize()
        require_solutions([problem.prediction], {"theta": theta, **sample.arrays}, len(sample))
    predictions = problem.get_reduction("prediction", lambda: [problem.prediction])
    _, row, _ = predictions.map_reduce(
        {"theta": theta}, rows, problem.thread_pool, len(rows), _find_largest, _merge_largest
    )
    row = rows.index[row] if isinstance(rows, InMemoryDataset) and rows.index is not None else row
    raise NonFiniteModelError(
        f"The model is not finite, or far too large, at its initial values: see row {row}. "
        "Change the initial values or check the formula's domain."
    )


def _find_largest(values: Array) -> tuple[float, int, int]:
    """Return the largest magnitude among the rows, the index of the first row that has it, and the row count."""
    magnitudes = np.nan_to_num(np.abs(values), nan=np.inf).reshape(len(values), -1).max(axis=1)
    return magnitudes.max(), int(magnitudes.argmax()), len(magnitudes)


def _merge_largest(first: tuple[float, int, int], second: tuple[float, int, int]) -> tuple[float, int, int]:
    magnitude, row = first[:2] if first[0] >= second[0] else (second[0], first[2] + second[1])
    return magnitude, row, first[2] + second[2]
