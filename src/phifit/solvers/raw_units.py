"""A formula's least-squares problem in the target's raw units.

Its graph then has no constant that depends on the data, so its compiled form serves the next fit too.
"""

import numpy as np

from phifit.graph.node import CONSTANT, INPUT, Array, Node

_MAX_SCALE = 1e50


def can_use_raw_units(scale: Array) -> bool:
    """Return whether weights of `1 / scale²` can replace the standardization of the target without overflow."""
    return all(1 / _MAX_SCALE < value < _MAX_SCALE for value in scale.ravel().tolist())


def remove_output_scaling(prediction: Node, target: Node) -> tuple[Node, Array] | None:
    """Return the prediction in raw units and the scale of each output, or None unless `target` is scaled alike."""
    if target.op is not INPUT:
        return None
    shift, scale = (np.zeros(target.shape) + target.attrs[name] for name in ("shift", "scale"))
    raw = prediction
    for op_name, operand, identity in (("divide", scale, 1), ("subtract", shift, 0)):
        has_constant = raw.op.name == op_name and raw.inputs[0].shape == raw.shape and raw.inputs[1].op is CONSTANT
        if has_constant and raw.inputs[1].attrs["value"].tobytes() == operand.tobytes():
            raw = raw.inputs[0]
        elif (operand != identity).any():
            return None
    return (raw, scale.ravel()) if can_use_raw_units(scale) else None
