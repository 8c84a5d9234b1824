"""The fits of one formula to groups of rows: one at a time with diagnostics, or many in a batch."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from phifit.cli.curve.table_formula import TableFormula
from phifit.engine.dataset import sample_indexes
from phifit.estimators.regressor import Regressor
from phifit.fitting.curves.aliases import find_grid_frequencies
from phifit.fitting.curves.fit import fit_curves
from phifit.fitting.curves.formula import CurveFormula, build_curve_formula
from phifit.fitting.curves.symmetries import align_fits
from phifit.graph.node import Array
from phifit.solvers.search.mirrors import compute_max_excess

# The groups that get a model, and so diagnostics and a figure. More take longer, and make the report larger.
MAX_MODEL_COUNT = 48
_MAX_PADDING_FACTOR = 10  # of a batch's points to the rows; it trades memory against the time of separate searches
_MAX_ALIGNMENT_ROW_COUNT = 256  # at which symmetries are tested; more take longer, and reject more false ones
_RIVAL_NOTE_PREFIX = "Another optimum"
_HETEROSCEDASTICITY_NOTE_PREFIX = "The size of the residuals varies"
_RIVAL_VALUE_PATTERN = re.compile(r"(\w+)=(-?[\d.]*\d(?:e[-+]\d+)?)")
_RIVAL_TOLERANCE = 1e-3  # relative; a note gives at least four digits
_TIE_TOLERANCE = 1e-6  # fits whose residual norms differ by a smaller fraction are equally good


@dataclass(frozen=True)
class GroupFit:
    """The rows of one group and their fit. `params` is empty if the fit failed, and `notes` has any warnings.

    `residual_norm` is the Euclidean norm of the residuals, in units of any `sigma`.
    """

    labels: dict[str, str]
    X: Array
    y: Array
    sigma: Array | None
    params: Mapping[str, Any] = field(default_factory=dict)
    stderr: Mapping[str, Any] = field(default_factory=dict)
    residual_norm: float = np.inf
    model: Regressor | None = None
    notes: Sequence[str] = ()

    @property
    def name(self) -> str:
        return ", ".join(f"{column} = {label}" for column, label in self.labels.items())

    @property
    def is_identified(self) -> bool:
        return bool(self.params and np.isfinite([*self.stderr.values()]).all())

    def compute_residual_statistic(self) -> float:
        """Return the reduced chi-square if `sigma` is known, and otherwise the residual standard deviation."""
        if not self.params or (degrees_of_freedom := len(self.y) - len(self.params)) < 1:
            return np.nan
        std = float(self.residual_norm / np.sqrt(degrees_of_freedom))
        return std if self.sigma is None else std * std

    def with_estimates(self, formula: TableFormula, params: Mapping[str, Any], stderr: Mapping[str, Any]) -> GroupFit:
        residuals = (self.y - formula(self.X, **params)) / (1 if self.sigma is None else self.sigma)
        return replace(self, params=params, stderr=stderr, residual_norm=float(np.hypot.reduce(residuals, initial=0)))


def fit_groups(formula: TableFormula, groups: Sequence[GroupFit]) -> list[GroupFit]:
    if len(groups) > MAX_MODEL_COUNT and (fits := _fit_batch(formula, groups)):
        return _add_diagnostics(formula, fits)
    fits = [_fit_group(formula, {}, group) for group in groups]
    # A formula may have equivalent optima, as with two rates that can be swapped. Refitting from one group's estimates
    # gives a name the same role in all groups.
    reference = next((fit for fit in fits if fit.is_identified), None)
    if reference is None:
        return fits
    fits = [fit if fit is reference else _refit_group(formula, reference.params, fit) for fit in fits]
    return _align_groups(formula, fits)


def _add_diagnostics(formula: TableFormula, fits: Sequence[GroupFit]) -> list[GroupFit]:
    """Return the `fits` of a batch with a model for the first groups, and for any that the batch left unfitted.

    Only a search finds rival optima. They are usually a property of the formula, so searches end at the first group
    that has none.
    """
    fits = list(fits)
    has_rival = True
    for index, fit in enumerate(fits):
        if not fit.params:
            fits[index] = _fit_group(formula, {}, fit)
        elif index < MAX_MODEL_COUNT:
            searched_fit = _fit_group(formula, {}, fit) if has_rival else fit
            has_rival = any(note.startswith(_RIVAL_NOTE_PREFIX) for note in searched_fit.notes)
            fits[index] = (
                _refit_group(formula, fit.params, searched_fit) if has_rival else _fit_group(formula, fit.params, fit)
            )
    return fits


def _align_groups(formula: TableFormula, fits: Sequence[GroupFit]) -> list[GroupFit]:
    """Return `fits` with one convention of signs and phases. A refit from a distant phase may negate an amplitude."""
    fits = list(fits)
    indexes = [index for index, fit in enumerate(fits) if fit.is_identified]
    if len(indexes) < 2:
        return fits
    X = np.concatenate([fits[index].X for index in indexes])
    rows = sample_indexes(len(X), min(len(X), _MAX_ALIGNMENT_ROW_COUNT), np.random.default_rng(0))
    curve = build_curve_formula(formula.create_function({}), X[rows], ())
    theta = _stack_values(curve, [fits[index].params for index in indexes])
    stderr = _stack_values(curve, [fits[index].stderr for index in indexes])
    for index, row, aligned_row in zip(indexes, theta, align_fits(curve, theta, stderr), strict=True):
        if (aligned_row != row).any():
            values = {**fits[index].params, **{name: aligned_row[i.item()] for name, i in curve.indexes.items()}}
            fits[index] = _refit_group(formula, values, fits[index])
    return fits


def _refit_group(formula: TableFormula, initial_values: Mapping[str, Any], fit: GroupFit) -> GroupFit:
    """Return the fit from `initial_values`, unless `fit` is better, or about as good with lower frequencies.

    A slightly better fit with negated values is also rejected.
    """
    refit = _fit_group(formula, initial_values, fit)
    is_negated = any(refit.params.get(name, 0) < 0 < value for name, value in fit.params.items())
    is_mirrored = is_negated and refit.residual_norm < (1 - _TIE_TOLERANCE) * fit.residual_norm
    if fit.is_identified and (is_mirrored or _has_new_alias(formula, fit, refit)):
        residual_dof = max(1, len(fit.y) - len(fit.params))
        min_ratio = np.sqrt(1 + compute_max_excess(residual_dof, fit.sigma is not None) / residual_dof)
        return refit if fit.residual_norm > min_ratio * refit.residual_norm else fit
    return refit if refit.residual_norm < (1 + _TIE_TOLERANCE) * fit.residual_norm else fit


def _has_new_alias(formula: TableFormula, fit: GroupFit, refit: GroupFit) -> bool:
    """Return whether a frequency is above the Nyquist frequency in `refit`, but not in `fit`."""
    if not refit.params:
        return False
    curve = build_curve_formula(formula.create_function({}), fit.X, ())
    theta = _stack_values(curve, [fit.params, refit.params])
    return any(frequency.is_aliased(theta).tolist() == [False, True] for frequency in find_grid_frequencies(curve))


def _stack_values(curve: CurveFormula, rows: Sequence[Mapping[str, Any]]) -> Array:
    """Return the values of each mapping in the order of theta."""
    names = sorted(curve.indexes, key=lambda name: curve.indexes[name].item())
    return np.array([[row[name] for name in names] for row in rows])


def _fit_group(formula: TableFormula, initial_values: Mapping[str, Any], group: GroupFit) -> GroupFit:
    """Return `group` fitted from `initial_values` or, if they are empty, from those of `formula`."""
    if len(group.y) < (parameter_count := len(formula.initial_values)):
        return replace(group, notes=[f"{parameter_count} parameters need at least as many rows, got {len(group.y)}."])
    model = Regressor(formula.create_function(initial_values), readout=False, verbose=False)
    with warnings.catch_warnings(record=True, action="always") as records:
        try:
            model.fit(group.X, group.y, sigma=group.sigma)
        except ValueError as error:
            return GroupFit(group.labels, group.X, group.y, group.sigma, notes=[str(error)])
    # A refit does not search again, so it keeps the rival optima that the search found.
    search_notes = [*(_update_rival(note, group.params, model.params_) for note in group.notes), *model.report_.notes]
    rival_notes = [note for note in search_notes if note.startswith(_RIVAL_NOTE_PREFIX)]
    messages = [str(record.message).removesuffix(" Raise max_iter.") for record in records]  # not a command option
    noise_notes = [
        note.replace("as sigma or sample_weight", "as --sigma")
        for note in model.report_.notes
        if note.startswith(_HETEROSCEDASTICITY_NOTE_PREFIX) and group.sigma is None
    ]
    notes = list(dict.fromkeys([*messages, *noise_notes, *rival_notes]))
    return replace(group.with_estimates(formula, model.params_, model.stderr_), model=model, notes=notes)


def _update_rival(note: str, old_params: Mapping[str, Any], new_params: Mapping[str, Any]) -> str:
    """Return `note`, with `old_params` as the rival optimum if the refit has moved to the one that it lists."""
    values = dict(_RIVAL_VALUE_PATTERN.findall(note))
    if values.keys() != old_params.keys():
        return note
    if not all(np.isclose(float(text), new_params[name], _RIVAL_TOLERANCE, 0) for name, text in values.items()):
        return note
    return _RIVAL_VALUE_PATTERN.sub(lambda match: f"{match[1]}={float(old_params[match[1]]):.6g}", note)


def _fit_batch(formula: TableFormula, groups: Sequence[GroupFit]) -> list[GroupFit] | None:
    """Fit all groups on the union of their points, or return None if they share too few.

    A group that does not converge to identified parameters stays unfitted.
    """
    X = np.concatenate([group.X for group in groups])
    group_indexes = np.repeat(np.arange(len(groups)), [len(group.y) for group in groups])
    keys = pd.DataFrame(np.column_stack([group_indexes, X]))
    replicate_indexes = keys.groupby(list(keys)).cumcount()
    points, point_indexes = np.unique(np.column_stack([X, replicate_indexes]), axis=0, return_inverse=True)
    if len(points) * len(groups) > _MAX_PADDING_FACTOR * len(X):
        return None

    def pad_rows(parts: list[Any]) -> Array:
        padded = np.full((len(groups), len(points)), np.nan)
        padded[group_indexes, point_indexes] = np.concatenate(parts)
        return padded

    sigma = None if groups[0].sigma is None else pad_rows([group.sigma for group in groups])
    curve = formula.create_function({})
    with warnings.catch_warnings(action="ignore"):
        fits = fit_curves(curve, points[:, :-1], pad_rows([group.y for group in groups]), sigma=sigma, verbose=False)
    is_fitted = fits.converged & np.isfinite([*fits.stderr.values()]).all(axis=0)
    return [
        group.with_estimates(formula, _select_curve(fits.params, index), _select_curve(fits.stderr, index))
        if is_fitted[index]
        else group
        for index, group in enumerate(groups)
    ]


def _select_curve(arrays: Mapping[str, Array], index: int) -> dict[str, float]:
    return {name: float(values[index]) for name, values in arrays.items()}
