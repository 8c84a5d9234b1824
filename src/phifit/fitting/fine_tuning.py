"""`warm_start` and `frozen_layers`: the features, classes and scaling that a fit takes over from an earlier one."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from phifit.data.chunked.chunks import is_chunked
from phifit.data.row_arguments import RowArguments
from phifit.data.sequences import is_ragged
from phifit.data.targets import is_label_matrix
from phifit.features.base import FeatureFunction
from phifit.fitting.data_loading import read_job
from phifit.fitting.grouped_fit import list_parameters
from phifit.fitting.initialization import find_output_trees
from phifit.fitting.input_shift import adapt_input_scaling
from phifit.fitting.job import Job, Task, WarmStart
from phifit.fitting.model import FittedModel
from phifit.fitting.network import Network
from phifit.fitting.options import FitOptions


def read_fine_tuning_job(
    previous: FittedModel | None,
    X: Any,
    y: Any,
    options: FitOptions,
    arguments: RowArguments,
    validation: tuple[Any, Any],
) -> Job:
    """Return the job of a fit. Its features continue those of `previous`, if given, and have their layers frozen."""
    if previous is None:
        if options.frozen_layers and isinstance(options.features, FeatureFunction):
            options = replace(options, features=freeze_layers(options.features, options.frozen_layers))
        return read_job(X, y, options, arguments, validation)
    warm_start = _create_warm_start(previous, options)
    options = replace(options, features=warm_start.member_features[0])
    classes = _find_retained_classes(previous.task, y)
    job = read_job(X, y, options, arguments, validation, classes=classes, warm_start=warm_start)
    if previous.task.classes is not None and classes is None:  # the readout's outputs are those of other classes
        for features in warm_start.member_features:
            features.fitted_readout = []
    return adapt_input_scaling(job)


def _create_warm_start(previous: FittedModel, options: FitOptions) -> WarmStart:
    """Return the state of `previous` from which a fit with `options` continues."""
    networks = [member.network for member in previous.ensemble.members]
    if find_output_trees(networks[0].features):
        raise ValueError("warm_start=True cannot continue Trees as the last layer. Set warm_start=False.")
    if repr(options.features) != repr(networks[0].features) or options.readout != bool(networks[0].head):
        raise ValueError(
            f"warm_start=True continues the fitted {networks[0].features!r} with readout={bool(networks[0].head)}, but "
            f"got features={options.features!r} and readout={options.readout}. Set warm_start=False for a new model."
        )
    if (options.ensemble or 1) != len(networks):
        raise ValueError(f"warm_start=True continues {len(networks)} member(s), got ensemble={options.ensemble}.")
    member_features = [freeze_layers(_copy_with_readout(network), options.frozen_layers) for network in networks]
    history = previous.ensemble.primary_member.report.history
    return WarmStart(member_features, networks[0].input_scaling, previous.task, history[-1] if history else 0.0)


def _copy_with_readout(network: Network) -> FeatureFunction:
    features = copy.deepcopy(network.features)
    features.fitted_readout = copy.deepcopy(network.get_readout_parameters())
    return features


def _find_retained_classes(task: Task, y: Any) -> Any:
    """Return the classes of `task` if they include all labels in `y`, since a few rows may lack some classes."""
    if task.likelihood.is_multilabel:
        return task.classes if is_label_matrix(y) and np.shape(y)[1] == task.output_count else None
    if task.classes is None or y is None or is_chunked(y):
        return task.classes
    labels = np.concatenate(y) if is_ragged(y) else np.ravel(y)
    return task.classes if set(labels.tolist()) <= set(task.classes.tolist()) else None


def freeze_layers(features: FeatureFunction, names: Sequence[str]) -> FeatureFunction:
    """Return a copy of `features` in which the parameters of the named parts are fixed."""
    if not names:
        return features
    features = copy.deepcopy(features)
    for name in names:
        part = _get_part(features, name)
        if not part.is_built:
            raise ValueError(
                f"frozen_layers names {name!r}, whose parameters have no values yet. "
                "Freeze a part of a fitted or built function, or fit first and then set warm_start=True."
            )
        if (trees := find_output_trees(features)) and any(f is trees for _, f in part.walk_functions()):
            raise ValueError(f"frozen_layers names {name!r}, but Trees as the last layer are always fitted again.")
        for param in list_parameters(part):
            if not param.fixed:
                param.fixed = param.is_frozen = True
    return features


def unfreeze_layers(features: FeatureFunction) -> None:
    """Undo `freeze_layers` in place, so that fitted features are trainable in another fit."""
    for param in list_parameters(features):
        if param.is_frozen:
            param.fixed = False
            del param.is_frozen


def require_frozen(network: Network, names: Sequence[str]) -> None:
    """Raise ValueError if `partial_fit` would change one of the named parts of `network`."""
    free_params = {block.owner[block.name] for block in network.parameter_table.free_blocks}
    for name in names:
        if not free_params.isdisjoint(list_parameters(_get_part(network.features, name))):
            raise ValueError(
                f"partial_fit cannot freeze {name!r}, which the previous fit trained. Call fit with warm_start=True."
            )


def _get_part(features: FeatureFunction, name: str) -> FeatureFunction:
    try:
        return features[name]
    except KeyError as error:
        raise ValueError(f"Invalid frozen_layers. {error.args[0]}") from None
