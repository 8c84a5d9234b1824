"""A feature function and its readout, built into one preconditioned computation graph."""

from typing import Any

import numpy as np

from phifit.engine.dataset import Dataset
from phifit.engine.threads import ThreadPool
from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.layers import Dense
from phifit.features.parameter_table import ParameterGroup, ParameterValues
from phifit.features.priors import Prior
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.fitting.grouped_fit import find_block_structure
from phifit.fitting.job import Job, Task
from phifit.fitting.pretrained import build_readout
from phifit.graph.callback import get_untraced_reason
from phifit.graph.elementwise import where
from phifit.graph.node import Array, Node, constant
from phifit.graph.training import remove_training_ops
from phifit.graph.traversal import sort_topologically, substitute_nodes
from phifit.solvers.loop import Report
from phifit.solvers.penalty import iterate_prior_blocks
from phifit.solvers.problem import Problem, Readout
from phifit.solvers.solve import build_problem


class Network:
    """The graph and parameters of one member.

    `output` is the prediction before the inverse link, standardized by `output_scaling`. `training_output` is the same
    with dropout, if there is any. `theta` holds the free parameters in preconditioned units.
    """

    def __init__(
        self,
        features: FeatureFunction,
        has_readout: bool,
        job: Job,
        rng: np.random.Generator,
        boosting_reports: list[Report],
    ) -> None:
        """Build the graph of `features`, in place. Any trees within it must be fitted already."""
        self.features = features
        self.output_scaling = job.task.output_scaling
        self.boosting_reports = boosting_reports
        context = BuildContext(job.rows, job.schema, rng, is_fitting=True)
        self.parameter_table = context.table
        # Without `warm_start`, the linear solver and an explicit l2 define their result regardless of initial values.
        is_warm_start = not job.options.l2 and job.options.solver != "linear"
        is_warm_start = is_warm_start or job.warm_start is not None or job.options.max_iter == 0
        context.input_scaling = job.warm_start.input_scaling if job.warm_start else None
        pretrained_readout = features.fitted_readout if is_warm_start else None
        self.parameter_table.is_anchored = pretrained_readout is not None
        tensor = features.build_output(context, None if has_readout else _get_channel_scaling(features, job))
        self.head = Dense(job.task.output_count) if has_readout else None
        if has_readout and pretrained_readout:
            self.head = build_readout(pretrained_readout, tensor, context, job)
        if job.options.max_iter == 0 and self.head and not self.head.is_built:
            raise ValueError(
                "max_iter=0 would leave the readout unfitted. Pass readout=False if the features give the "
                "prediction, or solver='linear' in place of max_iter=0 to fit only the readout."
            )
        feature_block_count = len(self.parameter_table.blocks)
        feature_size = self.parameter_table.size
        basis, self.output = self.apply_readout(tensor, context, job.task)
        self.readout = None
        if has_readout and not job.task.is_per_step:  # a head that all steps share is one more layer of the network
            self.readout = Readout(basis.z, slice(feature_size, self.parameter_table.size))
            for block in self.parameter_table.blocks[feature_block_count:]:
                block.group = ParameterGroup.READOUT
        if job.task.classes is not None:  # an unpenalized intercept would diverge for a class that the rows lack
            for block in self.parameter_table.free_blocks:
                if block.is_anchored and block.name == "bias":
                    block.priors = [(block.node.size, Prior.RIDGE)]
        # The output and the target are both zero at padded steps, so these add no loss.
        self.step_mask = context.build_step_mask(self.output)
        self.output = where(self.step_mask, self.output, 0) if self.step_mask else self.output
        if context.unconstrained_monotone_count:
            raise ValueError("A monotone Spline must reach the readout directly or through Concat, to stay monotone.")
        self.schema = context.schema
        self.features.set_input_schema(self.schema)
        self.training_output: Node | None = None
        if (inference_output := remove_training_ops(self.output)) is not self.output:
            self.training_output = self.output
            self.output = inference_output
        self.gradient_clip = context.gradient_clip
        self.theta = self.parameter_table.get_initial_theta()
        if self.readout and not self.readout.span.start:  # with fixed features there is no symmetry to break
            self.theta[:] = 0
        self.untraced_reason = get_untraced_reason([self.output])
        # A formula reads the raw inputs, and its model file need not hold their statistics.
        self.input_scaling = context.encoded_input.transform if has_readout or self.is_network else None
        if self.is_network or job.options.frozen_layers:
            features.fitted_readout = self.get_readout_parameters()
        elif features.fitted_readout is not None:
            del features.fitted_readout

    def get_readout_parameters(self) -> list[ParameterValues]:
        """Return the parameters of the readout's layers, which `ParameterTable.write_back` updates."""
        return [layer.get_built_parameters() for layer in self.head.sub_functions] if self.head else []

    def apply_readout(self, tensor: ScaledTensor, context: BuildContext, task: Task) -> tuple[ScaledTensor, Node]:
        """Return the input of the readout and the prediction, given the output `tensor` of the features."""
        if not self.head and task.classes is not None and tensor.raw in context.logits:
            class_logits, label_logits = context.logits[tensor.raw]
            width = label_logits.shape[-1] if task.is_per_step else label_logits.size
            uses_sigmoid = task.likelihood.is_multilabel or width == 1
            tensor = ScaledTensor.from_scaled(label_logits if uses_sigmoid else class_logits)
        if not task.is_per_step:
            tensor = context.flatten_rows(tensor, "The readout")
        elif tensor.z.shape[:-1] != context.schema.shape[:1]:
            raise ValueError(
                f"y has a target for each of {context.schema.shape[0]} steps, "
                f"but the features give rows of shape {tensor.z.shape}."
            )
        is_binary = task.classes is not None and task.output_count == 1
        if not self.head and is_binary and tensor.width == 2:  # a logit for each class, as for a softmax
            tensor = ScaledTensor.from_scaled(tensor.select_columns([1]).raw - tensor.select_columns([0]).raw)
        if not self.head and tensor.width != task.output_count:
            raise ValueError(
                f"With readout=False the features must give {task.output_count} column(s), got {tensor.width}."
            )
        return tensor, (
            self.head.build_graph(tensor, context, self.output_scaling) if self.head else tensor
        ).apply_scaling(self.output_scaling)

    def mask_target(self, task: Task) -> Node:
        """Return the task's target, with zeros at padded steps."""
        return where(self.step_mask, task.target, 0) if self.step_mask else task.target

    def __getstate__(self) -> dict[str, Any]:
        # With the nodes listed inputs first, a deep graph pickles without deep recursion.
        roots = [
            self.output,
            self.training_output or self.output,
            *(block.raw for block in self.parameter_table.free_blocks),
        ]
        return {"_nodes": sort_topologically(roots), **self.__dict__}

    @property
    def is_network(self) -> bool:
        return self.parameter_table.is_network

    def create_problem(self, task: Task, rows: Dataset, thread_pool: ThreadPool) -> Problem:
        """Return the optimization problem of fitting `theta` to `rows`."""
        table = self.parameter_table
        blocks = table.free_blocks
        priors = [
            run for block in blocks for run in iterate_prior_blocks(block.span.start, block.node.shape, block.priors)
        ]
        block_indexes, random_effect_indexes = find_block_structure(table, self.schema)
        return build_problem(
            self.output,
            self.mask_target(task),
            rows,
            task.likelihood,
            parameters=table.nodes,
            lower=table.gather_values(lambda block: block.lower),
            upper=table.gather_values(lambda block: block.upper),
            is_well_scaled=table.gather_values(lambda block: block.group is not ParameterGroup.FORMULA),
            thread_pool=thread_pool,
            readout=self.readout,
            priors=priors,
            is_anchored=table.is_anchored,
            training_prediction=self.training_output,
            max_gradient_norm=self.gradient_clip,
            block_indexes=block_indexes,
            random_effect_indexes=random_effect_indexes,
        )

    def build_fitted_output(self) -> Node:
        """Return the output graph with the parameters replaced by constants."""
        blocks = self.parameter_table.free_blocks
        values = {block.node: constant(self.theta[block.span].reshape(block.node.shape)) for block in blocks}
        return substitute_nodes([self.output], values)[0]

    def get_readout_weights(self) -> tuple[Array, Array]:
        """Return the weights `(features, outputs)` and the intercepts, in raw units."""
        output_count = len(self.output_scaling.scale)
        if self.head is None:
            return np.eye(output_count), np.zeros(output_count)
        flat_parameters = self.head.theta
        return flat_parameters[:-output_count].reshape(-1, output_count), flat_parameters[-output_count:]


def _get_channel_scaling(features: FeatureFunction, job: Job) -> AffineTransform:
    """Return the scaling of the last axis of the features' output, which has an image's channels unless it is flat."""
    scaling = job.task.output_scaling
    image_shape = job.task.image_shape
    if not image_shape or len(job.schema.shape) == 1:
        return scaling
    if any(function.keeps_step_axis is False for _, function in features.walk_functions()):
        return scaling
    channel_count = image_shape[-1] if len(image_shape) == len(job.schema.shape) else 1
    return AffineTransform(scaling.shift[:channel_count], scaling.scale[:channel_count])
