"""A change of basis that decorrelates nearly collinear columns. Their raw values stay the same."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from phifit.features.context import BuildContext
from phifit.features.scaled_tensor import BasisChange, ScaledTensor, apply_basis_changes
from phifit.graph.layout import reshape
from phifit.graph.node import PARAMETER, constant
from phifit.graph.products import matmul
from phifit.graph.traversal import sort_topologically

_MAX_WIDTH = 200  # the change of basis costs a dense matrix product for each row


def is_fixed(x: ScaledTensor) -> bool:
    """Return whether `x` depends on no trainable parameter."""
    return all(node.op is not PARAMETER for node in sort_topologically([x.z]))


def whiten_columns(
    x: ScaledTensor, context: BuildContext, targets: Iterable[int], regressors: Iterable[int], min_residual: float
) -> ScaledTensor:
    """Replace each of `targets` by its standardized residual on a constant, `regressors` and the earlier targets.

    Both are indexes of fixed columns. A residual below `min_residual` is rounding error, and is not amplified.
    """
    if x.width > _MAX_WIDTH or len(x.z.shape) > 1:
        return x
    values, weights = context.sample_values(x.z)
    normalized_weights = weights / weights.sum()
    means = normalized_weights @ values
    centered = (values - means) * np.sqrt(normalized_weights)[:, None]
    whitening = np.eye(x.width)
    offsets = np.zeros(x.width)
    basis = list(regressors)
    for index in targets:
        coefficients = np.linalg.lstsq(centered @ whitening[:, basis], centered[:, index], rcond=1e-8)[0]
        combination = whitening[:, index] - whitening[:, basis] @ coefficients
        if (norm := np.linalg.norm(centered @ combination)) > min_residual:
            whitening[:, index] = combination / norm
            basis.append(index)
        offsets[index] = means @ whitening[:, index]

    to_raw = apply_basis_changes(constant(whitening / x.scale[:, None]), x.basis_changes, to_raw=True)
    inverse_change = apply_basis_changes(constant(np.eye(x.width)), x.basis_changes, to_raw=False)
    from_raw = matmul(constant(np.linalg.inv(whitening) * x.scale), inverse_change)
    basis_change = BasisChange(0, reshape(to_raw, (1, *whitening.shape)), reshape(from_raw, (1, *whitening.shape)))
    z = matmul(x.z, constant(whitening)) - offsets
    shift = matmul(x.shift / x.scale, constant(whitening)) + offsets
    return replace(x, z=z, shift=shift, scale=np.ones(x.width), basis_changes=(basis_change,))
