"""An optimization problem: a loss summed over rows and its derivatives, as functions of a flat parameter vector."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial, reduce
from operator import add

import numpy as np
from scipy import sparse

from phifit.engine.cost import estimate_graph_cost, estimate_row_cost
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.engine.jacobian import build_row_gradients, build_sparse_matrix
from phifit.engine.ode.primitives import find_solutions
from phifit.engine.program import Executor
from phifit.engine.reduction import Reduction
from phifit.engine.threads import ThreadPool
from phifit.graph.derivatives import jvp, vjp
from phifit.graph.elementwise import multiply_no_nan, sqrt
from phifit.graph.layout import concatenate_flat
from phifit.graph.node import Array, Node, as_per_row, constant, input_data, parameter
from phifit.graph.products import MATMUL, gram, sum_over_rows
from phifit.graph.scan import SCAN
from phifit.graph.sparse import count_nonzeros, get_nonzeros
from phifit.graph.traversal import describe_structure, find_nodes, get_ops
from phifit.graph.vectorize import can_vectorize
from phifit.solvers.block_arrow import BlockArrowMatrix
from phifit.solvers.curvature import Curvature, DeviceGramMatrix, GramMatrix, JacobianMatrix, LazyJacobianMatrix
from phifit.solvers.likelihoods import Likelihood, WeightedSquaredLoss
from phifit.solvers.penalty import PriorBlock
from phifit.solvers.raw_units import remove_output_scaling

# The limits of a tall Jacobian that is stored explicitly, so that it can be factorized by QR.
_MAX_QR_COLUMN_COUNT = 60
_MAX_QR_ENTRY_COUNT = 1 << 20
_MAX_FUSED_SIZE = 16  # parameters; with more, the `JᵀJ` of a rejected step costs more than a separate pass saves
_MAX_SPARSE_DENSITY = 0.22  # of a readout's features; above it a dense Gram matrix is faster
_MIN_GPU_MATRIX_SIZE = 600  # columns; a smaller matrix is factorized on the CPU
_MAX_SHARED_STRUCTURE_COUNT = 32
_MAX_PLANNED_ROW_COUNT = 2048  # a native plan is the same for any larger count


@lru_cache(_MAX_SHARED_STRUCTURE_COUNT)
def _get_shared_reductions(_structure: Hashable) -> dict[object, Reduction]:
    """Return the cache of reductions that all problems of this structure share."""
    return {}


@dataclass(frozen=True)
class Readout:
    """The final linear layer. `span` is the end of the parameter vector: its weights, then its intercepts."""

    features: Node
    span: slice


@dataclass(eq=False)
class Problem:
    """The weighted loss of `prediction`, a graph of the parameter nodes, against `target`. See `build_problem`.

    Attributes
    ----------
    is_well_scaled : array of bool
        The parameters whose scale is of order one, such as a network's weights on standardized inputs.
    fixed : sequence of int or array
        The indexes, or a mask, of the parameters that keep their initial values.
    priors : sequence of PriorBlock
        The parameters that `l2` penalizes, and the form of their penalty.
    is_anchored : bool
        Whether the parameters are offsets from pretrained values.
    pretraining_loss : float
        The mean loss of the pretrained values on their own training rows, or 0 if it is unknown.
    has_explicit_features : bool
        Whether the user chose the features, so that linear terms with ample rows are not shrunk.
    training_prediction : Node or None
        The prediction with dropout or truncated gradients, if it has any.
    max_gradient_norm : float
        The maximum norm of a minibatch's mean gradient.
    block_indexes : array of shape (groups, block size), or None
        The parameters of each group. No row depends on those of two groups, so the curvature is a block-arrow matrix.
    random_effect_indexes : sequence of array
        For each grouping, the deviations that `solve_mixed_problem` draws from one distribution, `(groups, effects)`.
    """

    prediction: Node
    target: Node
    likelihood: Likelihood
    parameters: Sequence[Node]
    lower: Array
    upper: Array
    is_well_scaled: Array
    rows: Dataset
    executor: Executor
    dtype: str = "float64"
    thread_pool: ThreadPool = field(default_factory=ThreadPool)
    readout: Readout | None = None
    fixed: Sequence[int] | Array = ()
    priors: Sequence[PriorBlock] = ()
    is_anchored: bool = False
    pretraining_loss: float = 0.0
    has_explicit_features: bool = False
    training_prediction: Node | None = None
    max_gradient_norm: float = math.inf
    block_indexes: Array | None = None
    random_effect_indexes: Sequence[Array] = ()
    _reductions: dict[object, Reduction] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.likelihood.is_least_squares and "target_weight" in self.rows.shapes:
            self.likelihood = WeightedSquaredLoss(
                self.likelihood.dispersion, design_effect=self.likelihood.design_effect
            )

    @cached_property
    def is_fixed(self) -> Array:
        mask = np.zeros(self.size, bool)
        if len(self.fixed):
            mask[np.asarray(self.fixed)] = True
        return mask

    @cached_property
    def fixed_count(self) -> int:
        return int(np.count_nonzero(self.is_fixed)) if len(self.fixed) else 0

    @cached_property
    def well_scaled_count(self) -> int:
        return int(np.count_nonzero(self.is_well_scaled))

    @cached_property
    def is_all_well_scaled(self) -> bool:
        return self.well_scaled_count == self.size

    @cached_property
    def untraced_reason(self) -> str | None:
        """Why the prediction could not be traced, if it could not."""
        return None

    @property
    def size(self) -> int:
        return len(self.lower)

    @property
    def output_count(self) -> int:
        return self.prediction.size

    @cached_property
    def targets_per_row(self) -> float:
        """The mean number of targets that are not missing."""
        return self.output_count * self.likelihood.observed_fraction

    @property
    def residual_count(self) -> int:
        return len(self.rows) * self.output_count

    @cached_property
    def is_convex(self) -> bool:
        """Whether only the readout is free."""
        return self.readout is not None and bool(self.is_fixed[: self.readout.span.start].all())

    @cached_property
    def is_single_readout(self) -> bool:
        """Whether the parameters are those of a readout with one output, whose Jacobian is its features."""
        return bool(
            self.readout and not self.readout.span.start and self.output_count == 1 and not self.untraced_reason
        )

    @cached_property
    def is_network(self) -> bool:
        """Whether weights, knots or centers before the readout are free. A formula's parameters do not count."""
        is_weight = self.is_well_scaled & ~self.is_fixed if len(self.fixed) else self.is_well_scaled
        return bool(np.count_nonzero(is_weight[: self.readout.span.start if self.readout else self.size]))

    @cached_property
    def has_shared_weights(self) -> bool:
        """Whether a weight matrix is applied to many time steps or pixels of each row."""
        if not self.is_network:
            return False
        return self.is_recurrent or any(node.size > node.shape[-1] for node in find_nodes([self.prediction], MATMUL))

    @cached_property
    def is_recurrent(self) -> bool:
        return SCAN in get_ops(self.prediction)

    @cached_property
    def has_ode(self) -> bool:
        return bool(find_solutions([self.prediction]))

    @cached_property
    def total_weight(self) -> float:
        return self.rows.total_weight

    @cached_property
    def is_bounded(self) -> bool:
        """Whether any parameter has a finite bound or is fixed."""
        has_bound = np.count_nonzero(np.isfinite(self.lower)) or np.count_nonzero(np.isfinite(self.upper))
        return bool(has_bound or self.fixed_count)

    def is_at_anchor(self, theta: Array) -> bool:
        """Return whether `theta` gives every parameter a pretrained value, towards which the penalty shrinks."""
        return self.is_anchored and not theta.any()

    def get_bounds(self, theta: Array) -> tuple[Array, Array]:
        """Return the lower and upper bounds. Both are the value in `theta` for a fixed parameter."""
        if not self.is_bounded:
            return self.lower, self.upper
        return np.where(self.is_fixed, theta, self.lower), np.where(self.is_fixed, theta, self.upper)

    @cached_property
    def has_bounded_readout(self) -> bool:
        """Whether some readout weights have a lower bound, as those of a monotone spline do."""
        return self.readout is not None and bool(np.isfinite(self.lower[self.readout.span]).any())

    @cached_property
    def pass_cost(self) -> float:
        """The estimated cost of one gradient over all rows."""
        return 3 * len(self.rows) * estimate_graph_cost(self.prediction)

    @property
    def matrix_cost(self) -> float:
        """The estimated cost of forming and factorizing the Gauss-Newton matrix."""
        if self.block_indexes is not None:
            return self.pass_cost * self.output_count
        if self._has_sparse_jacobian:
            return len(self.rows) * estimate_row_cost([self._build_gram_graph()]) + self.size**3 / 3 + self.pass_cost
        min_size, max_size = sorted((self.size, self.residual_count))
        gram_factor = 0.5 if min_size == self.size else 3  # the dual system is formed again for each damping
        return min_size**2 * (gram_factor * max_size + min_size / 3) + self.pass_cost * self.output_count

    @cached_property
    def row_weight(self) -> Node:
        return input_data("weight", ()) if "weight" in self.rows.shapes else constant(1.0)

    def get_reduction(self, key: object, build_graph: Callable[[], Sequence[Node]], dtype: str = "") -> Reduction:
        """Return the reduction cached under `key`. `build_graph` is called only on a cache miss."""
        if key not in self._reductions:
            self._reductions[key] = Reduction(build_graph(), self.executor, dtype or self.dtype, len(self.rows))
        return self._reductions[key]

    def run_graph(
        self,
        key: object,
        build_graph: Callable[[], Sequence[Node]],
        rows: InMemoryDataset | None = None,
        dtype: str = "",
        **inputs: Array,
    ) -> list[Array]:
        """Return the outputs of the graph cached under `key` on `rows`, which default to the problem's."""
        return self.get_reduction(key, build_graph, dtype)(inputs, rows or self.rows, self.thread_pool)

    def build_loss_graph(self) -> Node:
        return sum_over_rows(self.row_weight * self.likelihood.compute_loss(self.prediction, self.target))

    def build_gradient_graph(self, parameters: Sequence[Node] = ()) -> Node:
        cotangent = self.row_weight * self.likelihood.compute_gradient(self.prediction, self.target)
        return concatenate_flat(vjp(self.prediction, cotangent, parameters or self.parameters))

    def compute_loss(self, theta: Array, rows: InMemoryDataset | None = None) -> float:
        return float(self.run_graph("loss", lambda: [self.build_loss_graph()], rows, theta=theta)[0].item())

    def compute_loss_and_gradient(self, theta: Array) -> tuple[float, Array]:
        loss, gradient = self.run_graph(
            "gradient", lambda: [self.build_loss_graph(), self.build_gradient_graph()], theta=theta
        )
        return loss.item(), gradient.astype(float, copy=False)

    def _build_jacobian_graph(self, parameters: Sequence[Node]) -> Node:
        """Return each row's whitened Jacobian for one output, which the one-hot input "selector" selects."""
        selector = parameter("selector", self.prediction.shape) if self.output_count > 1 else constant([1.0])
        cotangent = sqrt(self.row_weight) * self.likelihood.apply_hessian_sqrt(self.prediction, self.target, selector)
        return build_row_gradients(self.prediction, as_per_row(cotangent), parameters)

    @cached_property
    def _has_sparse_jacobian(self) -> bool:
        if not (self.readout and self.is_single_readout and self.residual_count >= self.size):
            return False
        return count_nonzeros(self.readout.features) + 1 <= _MAX_SPARSE_DENSITY * self.size

    def _build_gram_graph(self) -> Node:
        if not (self.readout and self._has_sparse_jacobian):
            return gram(self._build_jacobian_graph(self.parameters))
        design = concatenate_flat([self.readout.features, constant([1.0])])
        return gram(design, self._build_curvature_root(), _MAX_SPARSE_DENSITY)

    @cached_property
    def is_expansion_cheap(self) -> bool:
        """Whether `compute_expansion` applies, and costs little more than the gradient alone."""
        is_narrow = self.output_count == 1 and self.size <= min(_MAX_FUSED_SIZE, self.residual_count)
        is_plain = not (self.untraced_reason or self.has_ode or self.is_network) and self.block_indexes is None
        is_plain = is_plain and (self.is_convex or not self.readout)  # variable projection moves the iterate again
        return is_narrow and is_plain and self.dtype == "float64" and self.executor != "cuda"

    def compute_expansion(self, theta: Array) -> tuple[float, Array, GramMatrix]:
        """Return the loss, its gradient and the Gauss-Newton matrix of a single output, from one pass over the rows."""
        loss, gradient, matrix = self._run_shared_graph("expansion", Problem._build_expansion_graphs, theta=theta)
        return loss.item(), gradient, self._sum_gram_matrices([matrix])

    def _run_shared_graph(self, key: str, build_graph: Callable[[Problem], list[Node]], **inputs: Array) -> list[Array]:
        """Return outputs that are proportional to the loss, from the programs of `_raw_form` if there is one."""
        problem, precision = self._raw_form or (self, 1.0)
        outputs = problem.get_reduction(key, partial(build_graph, problem))(inputs, self.rows, self.thread_pool)
        return outputs if problem is self else [precision * values for values in outputs]

    @cached_property
    def _raw_form(self) -> tuple[Problem, float] | None:
        """A formula's problem in raw units, whose programs later fits reuse, and the factor for its loss."""
        is_formula = self.is_expansion_cheap and not self.readout and can_vectorize(self.prediction)
        unscaled = remove_output_scaling(self.prediction, self.target) if is_formula else None
        if not (unscaled and self.likelihood.is_least_squares):
            return None
        prediction, scale = unscaled
        problem = replace(self, prediction=prediction, target=input_data(self.target.attrs["name"], self.target.shape))
        graphs = prediction, problem.target, self.row_weight, *self.parameters
        settings = self.executor, min(len(self.rows), _MAX_PLANNED_ROW_COUNT)
        problem._reductions = _get_shared_reductions((*map(describe_structure, graphs), *settings))
        return problem, scale.item() ** -2

    def _build_expansion_graphs(self) -> list[Node]:
        if not self.is_expansion_cheap or self._has_sparse_jacobian:
            return [self.build_loss_graph(), self.build_gradient_graph(), self._build_gram_graph()]
        # One backward pass serves both derivatives.
        slopes = build_row_gradients(self.prediction, as_per_row(constant([1.0])), self.parameters)
        scores = self.row_weight * self.likelihood.compute_gradient(self.prediction, self.target)
        gradient = sum_over_rows(multiply_no_nan(scores, slopes))
        return [self.build_loss_graph(), gradient, gram(multiply_no_nan(self._build_curvature_root(), slopes))]

    def _build_curvature_root(self) -> Node:
        """Return the square root of each row's weighted second derivative of the loss, for a single output."""
        return sqrt(self.row_weight) * self.likelihood.apply_hessian_sqrt(self.prediction, self.target, constant([1.0]))

    def replace_rows(self, rows: Dataset) -> Problem:
        """Return the problem on other rows. It shares this one's compiled programs."""
        problem = replace(self, rows=rows)
        problem._reductions = self._reductions
        return problem

    @cached_property
    def _should_store_jacobian(self) -> bool:
        """Return whether J is wide, or is small and may be ill-conditioned."""
        is_small = self.size <= _MAX_QR_COLUMN_COUNT and self.residual_count * self.size <= _MAX_QR_ENTRY_COUNT
        return (is_small and not self.is_all_well_scaled) or self.residual_count < self.size

    def compute_curvature(
        self, theta: Array, is_penalty_diagonal: bool, *, use_float32: bool = False, rows: InMemoryDataset | None = None
    ) -> Curvature:
        """Return the Gauss-Newton matrix at `theta`. `use_float32` forms `JᵀJ` in single precision."""

        def build_gram() -> list[Node]:
            return [self._build_gram_graph()]

        if self.block_indexes is not None:
            jacobian = self._compute_sparse_jacobian(theta)
            return BlockArrowMatrix((jacobian.T @ jacobian).tocsc(), self.block_indexes)
        if is_penalty_diagonal and self._should_store_jacobian:
            return JacobianMatrix(self._compute_jacobian(theta))
        dtype = "float32" if use_float32 else self.dtype
        return self._sum_gram_matrices(
            self.run_graph(("JᵀJ", dtype), build_gram, rows, dtype, theta=theta, selector=selector)[0]
            for selector in np.eye(self.output_count)
        )

    def attach_jacobian(self, matrix: GramMatrix, theta: Array) -> Curvature:
        """Return `matrix`, the `JᵀJ` at `theta`, with a fallback to QR if J may be ill-conditioned."""
        if not self._should_store_jacobian:
            return matrix
        return LazyJacobianMatrix(matrix, partial(self._compute_jacobian, theta))

    def _compute_jacobian(self, theta: Array) -> Array:
        blocks = [
            self.run_graph("J", lambda: [self._build_jacobian_graph(self.parameters)], theta=theta, selector=row)[0]
            for row in np.eye(self.output_count)
        ]
        return (blocks[0] if len(blocks) == 1 else np.concatenate(blocks)).astype(float, copy=False)

    def _compute_sparse_jacobian(self, theta: Array) -> sparse.csr_array:
        def build_graph() -> list[Node]:
            return [as_per_row(node) for node in get_nonzeros(self._build_jacobian_graph(self.parameters))]

        results = [
            self.run_graph("sparse J", build_graph, dtype="float64", theta=theta, selector=selector)
            for selector in np.eye(self.output_count)
        ]
        values, columns = map(np.concatenate, zip(*results, strict=True))
        return build_sparse_matrix(values, columns, self.size)

    def compute_readout_system(self, theta: Array) -> tuple[Curvature, Array]:
        """Return the Gauss-Newton matrix and the gradient for the readout alone."""

        def build_graph() -> list[Node]:
            return [
                gram(self._build_jacobian_graph(self.parameters[-2:])),
                self.build_gradient_graph(self.parameters[-2:]),
            ]

        results = [
            self.run_graph("readout", build_graph, theta=theta, selector=selector)
            for selector in np.eye(self.output_count)
        ]
        return self._sum_gram_matrices(matrix for matrix, _ in results), results[0][1].astype(float, copy=False)

    def compute_geodesic_term(self, theta: Array, velocity: Array) -> Array:
        """Return `Jᵀ` times the prediction's second directional derivative along `velocity`."""
        (term,) = self._run_shared_graph("geodesic", Problem._build_geodesic_graph, theta=theta, velocity=velocity)
        return term.astype(float, copy=False)

    def _build_geodesic_graph(self) -> list[Node]:
        tangents = {node: parameter("velocity", node.shape, node.attrs["start"]) for node in self.parameters}
        second_derivative = jvp(jvp(self.prediction, tangents), tangents)
        cotangent = self.row_weight * self.likelihood.apply_hessian(self.prediction, self.target, second_derivative)
        return [concatenate_flat(vjp(self.prediction, cotangent, self.parameters))]

    def _sum_gram_matrices(self, matrices: Iterable[Array]) -> GramMatrix:
        lower = reduce(add, matrices).astype(float, copy=False)
        return (
            DeviceGramMatrix(lower)
            if self.executor == "cuda" and len(lower) >= _MIN_GPU_MATRIX_SIZE
            else GramMatrix(lower)
        )
