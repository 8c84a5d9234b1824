"""Applies a function of the channels at each step of a sequence or each pixel of an image."""

from collections.abc import Callable
from dataclasses import replace

from phifit.data.schema import Schema
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.features.context import BuildContext
from phifit.features.scaled_tensor import ScaledTensor
from phifit.graph.layout import concatenate_flat, reshape, zeros
from phifit.graph.node import CONSTANT, DROPOUT_MASK, INPUT, Array, Node, input_data
from phifit.graph.scan import scan
from phifit.graph.traversal import sort_topologically, substitute_nodes


def create_step_context(steps: Array | Dataset, context: BuildContext) -> BuildContext:
    """Return a context whose rows are `steps`, and which shares the parameter table of `context`."""
    rows = steps if isinstance(steps, Dataset) else InMemoryDataset({"X": steps})
    step_context = BuildContext(rows, Schema(rows.shapes["X"]), context.rng)
    step_context.table = context.table
    return step_context


def scan_steps(result: Node, items: Node, state_size: int, *, is_recurrent: bool, truncate: int | None = None) -> Node:
    """Scan the graph `result` of a step context over `items`, and stack its outputs.

    If `is_recurrent`, the graph's input is the item followed by the previous output.
    """
    order = sort_topologically([result])
    # Hoist loop invariants out of the scan, including dropout masks.
    invariants = [x for node in order if node.is_per_row for x in node.inputs if not (x.is_per_row or x.op is CONSTANT)]
    operands = [*dict.fromkeys(invariants), *(node for node in order if node.op is DROPOUT_MASK)]

    def build_step(previous: Node, item: Node, *operand_values: Node) -> Node:
        step_input = concatenate_flat([item, previous]) if is_recurrent else item
        replacements = {
            node: (step_input - node.attrs["shift"]) / node.attrs["scale"] for node in order if node.op is INPUT
        }
        return substitute_nodes([result], replacements | dict(zip(operands, operand_values, strict=True)))[0]

    return scan(build_step, zeros((state_size,)), items, operands, truncate=truncate)


def apply_per_position(
    build_graph: Callable[[ScaledTensor, BuildContext], ScaledTensor], x: ScaledTensor, context: BuildContext
) -> ScaledTensor:
    """Apply `build_graph` at each position of `x`. It is initialized from the data of all positions together."""
    if context.is_building:
        step_context = create_step_context(context.evaluate_all_rows(x.raw, (x.width,)), context)
    else:
        step_context = create_step_context(context.sample_values(x.raw)[0].reshape(-1, x.width), context)
    step_input = ScaledTensor.from_scaled(input_data("X", (x.width,))) if x.is_unscaled else step_context.get_input()
    output = build_graph(step_input, step_context)
    context.unconstrained_monotone_count += step_context.unconstrained_monotone_count
    items = reshape(x.raw, (x.raw.size // x.width, x.width))

    def map_positions(result: Node) -> Node:
        return reshape(scan_steps(result, items, 1, is_recurrent=False), (*x.raw.shape[:-1], output.width))

    z = map_positions(output.z)
    return replace(output, raw=z if output.is_unscaled else map_positions(output.raw), z=z)
