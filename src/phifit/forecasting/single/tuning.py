"""Estimation of the Box-Cox power, the penalty strengths and the variances, by block coordinate descent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import blas, lapack
from scipy.special import softmax

from phifit.forecasting.anomalies import (
    MAX_SHIFTS,
    AnomalyDetector,
    LevelShifts,
    RecentShift,
    SeasonalShifts,
    SeasonalSpikes,
    find_bursts,
    find_final_peak,
    find_final_run,
    find_paired_spikes,
    find_recent_shift,
    find_recurring_spikes,
    find_seasonal_shifts,
    find_unseasonal_jump,
    winsorize_series,
)
from phifit.forecasting.box_cox import BoxCoxTransform, is_intermittent
from phifit.forecasting.distributions import find_extreme_sizes
from phifit.forecasting.process_noise import build_processes
from phifit.forecasting.replicates import Replicates, winsorize_squares
from phifit.forecasting.seasons import Season
from phifit.forecasting.single.fixed_effects import FixedEffects
from phifit.forecasting.specification import ForecastSpec, LinearTrend
from phifit.forecasting.spectrum import compute_expected_power, compute_power_at, estimate_variances
from phifit.forecasting.terms import (
    TIME,
    TREND,
    DesignTerm,
    build_design,
    build_penalty,
    compute_column_offsets,
    split_rows,
)
from phifit.graph.node import Array
from phifit.solvers.curvature import GramMatrix
from phifit.solvers.likelihoods import SquaredLoss
from phifit.solvers.marginal_likelihood import ObservationModel, update_strengths

_WHITENED = ObservationModel(SquaredLoss(dispersion=1.0))
_MAX_ITERATIONS = 10
_PENALTY_UPDATES = 3  # in each iteration
_NOISE_PSEUDO_COUNT = 0.5
_INITIAL_STRENGTH = 1e-6  # weak, so that a new shift or spike is removed completely
_LOW_FREQUENCIES = slice(120, 480)  # DCT coefficients with periods of about a hundredth of the history
_TOLERANCE = 0.25  # the mean change in the logarithm of the expected power
_MAX_STRENGTH_RATIO = 30.0  # in one update
_MIN_POWER = 1e-9
_RARE_FRACTION = 0.05  # of the cells
_BURST_VARIANCE_FACTOR = 100.0  # times its squared size
# Interpolating the gaps of a shorter history makes its noise autocorrelated. The exact spectrum takes quadratic time.
_MIN_INTERPOLATED_CELLS = 50
_MAX_EXACT_CELLS = 200
_MAX_REPLICATE_ROWS = 20_000  # bounds the memory of their design matrix
_MIN_ZERO_FRACTION = 0.05  # of the cells; fewer zeros bias the noise variance by less than its sampling error
_MIN_CELLS_ABOVE_FLOOR = 10  # fewer give too noisy a variance
FLOOR_MARGIN = 2.0  # in standard deviations of the noise; closer to the floor, the noise is censored
_MAX_SHIFT_PERIOD = 168.5  # in cells, a week of hours; each position takes a test, and may take a feature
_MIN_PEAK_PERIOD = 40  # in cells; the harmonics of a shorter season absorb a peak of several cells
_MAX_CONFOUNDED_CYCLES = 2.6  # with more, the other cycles distinguish the season from a level shift
_MIN_PLATEAU_CELLS = 2  # with fewer, the end of a trend is indistinguishable from an outlier
_MIN_TREND_CELLS = 12
_OUTLIER_PROBABILITY = 0.02  # the prior of a cell; a lower one prefers any other explanation of extreme values
_TREND_END_CANDIDATES = 32  # trades the resolution of that end for time
_TREND_END_THRESHOLD = 2.0  # standard errors; a lower value finds more ends, and costs more series a second fit
_BOX_COX_POWERS = np.linspace(0, 1, 11)


def _needs_exact_spectrum(spec: ForecastSpec) -> bool:
    """Return whether to drop the empty cells instead of interpolating them.

    Interpolated cells count as residual degrees of freedom. If they are a large part of those, features that
    interpolate the occupied cells appear to fit without noise, and lose their penalty.
    """
    cell_count = len(spec.grid.occupied)
    empty_count = spec.grid.size - cell_count
    if cell_count < _MIN_INTERPOLATED_CELLS:
        return empty_count > 0
    residual_dof = max(cell_count - compute_column_offsets(spec.terms)[-1], 0)
    return bool(cell_count < _MAX_EXACT_CELLS and 2 * empty_count > residual_dof)


class SpectralTuner:
    """Maximises the Whittle likelihood of the DCT of the grid's cell means.

    After `fit`, `variances` holds the noise variance of a cell and then the variance of each process, and
    `outlier_variances` the extra noise variance of each occupied cell. The level is known to shift at the occupied
    cell `shift_cell`, if that is given. `inflation`, from 1 to 2, is the factor by which the priors raise the variances
    above their maximum-likelihood values. `power_std` is the posterior standard deviation of the Box-Cox power.
    """

    def __init__(
        self, spec: ForecastSpec, y: Array, transform: BoxCoxTransform, is_sparse: bool, shift_cell: int | None
    ) -> None:
        grid = spec.grid
        processes = build_processes(spec.seasons, compute_column_offsets(spec.terms).tolist(), grid)
        autocovariances = np.array([process.compute_autocovariance(grid.lags) for process in processes])
        if _needs_exact_spectrum(spec):
            spectra = compute_power_at(autocovariances, grid.occupied)
            grid = grid.drop_empty_cells()
        else:
            spectra = compute_expected_power(autocovariances)
        self.processes = processes
        self.transform = transform
        self.power_std = 0.0
        self.terms = list(spec.terms)
        self.penalty = build_penalty(spec.terms)
        self.outlier_variances = np.zeros(len(grid.occupied))
        self.shift_times = np.zeros(0)
        self.fixed_effects = FixedEffects.create_empty()

        self._grid = grid
        self._y = y
        self._row_inputs = spec.inputs
        self._inputs = grid.compute_means(spec.inputs)
        self._design = build_design(spec.terms, self._inputs)
        self._design_dct = grid.compute_dct(self._design)
        self._z = grid.compute_means(transform(y))
        # A rare indicator may have any effect, so its cells are never outliers.
        is_active = self._design[:, self._is_fixed_effect] != 0
        has_rare_indicator = is_active[:, is_active.mean(axis=0) < _RARE_FRACTION].any(axis=1)
        is_piecewise_constant = not is_sparse and np.mean(np.diff(y) != 0) < _RARE_FRACTION
        self._may_shift = not is_intermittent(y) or is_piecewise_constant
        is_candidate = grid.compute_means(find_extreme_sizes(y) * 1.0) > 0 if is_sparse else not is_intermittent(y)
        self._may_be_outlier = ~has_rare_indicator & is_candidate
        self._may_shift_at_end = self._may_shift and not has_rare_indicator[-1]
        self._shift_cell = shift_cell
        if shift_cell is not None:
            self._may_be_outlier[shift_cell:] = False
        self._cleaned = np.where(self._may_be_outlier, winsorize_series(self._z), self._z)
        seasons = spec.seasons if grid.width == 1 else []
        self._season_positions = [(season, season.compute_positions(self._inputs)) for season in seasons]

        self._spectra = grid.adjust_spectra_for_gaps(np.vstack([np.ones(grid.size - 1), spectra]))
        self._pseudo_counts = np.array([_NOISE_PSEUDO_COUNT, *(process.pseudo_count for process in processes)])
        # Each initial variance explains at most a tenth of a spectrum of white noise plus a random walk.
        initial_power = self._spectra[0] + self._spectra[1] / grid.width
        initial_power *= np.mean(grid.compute_dct(self._cleaned) ** 2 / initial_power) + _MIN_POWER
        self.variances = 0.1 / np.max(self._spectra / initial_power, axis=1)
        self._power = 0.3 * initial_power

    def fit(self) -> SpectralTuner:
        self._update_gram()
        if self._shift_cell is not None:
            self._add_shifts([self._shift_cell])
        self._add_seasonal_shifts()
        self._add_final_peak()
        self._run_iterations(min_iterations=3, is_cold_start=True)
        if any(term.is_fixed_effect for term in self.terms):
            self._extract_fixed_effects()
            self._run_iterations(min_iterations=2, is_cold_start=False)
        return self

    def _run_iterations(self, min_iterations: int, is_cold_start: bool) -> None:
        for iteration in range(_MAX_ITERATIONS):
            previous_power = self._power
            self._fit_weights(penalty_updates=0 if is_cold_start and iteration == 0 else _PENALTY_UPDATES)
            self._fit_variances()
            if self._may_shift or self._may_be_outlier.any():
                self._detect_anomalies()
                self._add_recurring_spikes()
            self._update_gram()
            if iteration + 1 >= min_iterations and abs(np.log(self._power / previous_power).mean()) < _TOLERANCE:
                break
            if is_cold_start and self.transform.is_power_free:
                self._fit_box_cox_power()
        self._fit_weights(penalty_updates=_PENALTY_UPDATES)

    def compute_residuals(self, inputs: Array, z: Array) -> Array:
        return np.asarray(z - build_design(self.terms, inputs) @ self._weights)

    def find_recent_shift(self) -> RecentShift | None:
        """Return a possible level shift near the end that the terms do not model."""
        period = self._season_positions[0][0].period if self._season_positions else 1.0
        residuals = self._z - self._design @ self._weights
        return find_recent_shift(residuals, period, len(self.shift_times)) if self._may_shift_at_end else None

    def find_unseasonal_jump(self) -> int | None:
        """Return the cell of a jump that is not a level shift yet, if so few cycles let the season absorb one."""
        if not self._season_positions or not self._may_shift or self.shift_times.size:
            return None
        period = self._season_positions[0][0].period
        is_short = _MIN_TREND_CELLS < len(self._z) < _MAX_CONFOUNDED_CYCLES * period
        return find_unseasonal_jump(self._inputs[:, TIME], self._z, period) if is_short else None

    def mark_final_outliers(self, first_cell: int) -> None:
        """Treat the occupied cells from `first_cell` on as a burst, which then has no effect on the level."""
        self.outlier_variances[first_cell:] = _BURST_VARIANCE_FACTOR * np.ptp(self._z) ** 2

    def find_trend_end(self) -> float | None:
        """Return the time in the history's second half after which the slope may be zero, by a score test."""
        times = self._inputs[:, TIME]
        if len(times) < _MIN_TREND_CELLS:
            return None
        lengths = np.geomspace(_MIN_PLATEAU_CELLS, len(times) // 2, _TREND_END_CANDIDATES).round().astype(int)
        ends = times[-1 - np.unique(lengths)]
        hinges = self._grid.compute_dct(np.maximum(times[:, None] - ends, 0))
        weighted = hinges / self._power[:, None]
        explained = self._compute_covariance_factor() @ (self._design_dct.T @ weighted)
        information = np.maximum(np.sum(hinges * weighted, axis=0) - np.sum(explained**2, axis=0), _MIN_POWER)
        # A short plateau lies far from a precise trend, so its cells were classified as outliers.
        final_excess = (self._z - self._cleaned) * find_final_run(self.outlier_variances > 0)
        residuals = self._compute_residual_dct() + self._grid.compute_dct(final_excess)
        scores = -np.sign(self._weights[self._trend_column]) * (residuals @ weighted)
        scores /= np.sqrt(information)
        return float(ends[scores.argmax()]) if scores.max() > _TREND_END_THRESHOLD else None

    def compute_log_evidence(self) -> float:
        """Return the log marginal likelihood of the transformed series, up to a constant."""
        has_excess = self.outlier_variances > 0
        excess = self.outlier_variances[has_excess]
        deviances = (
            np.log(self._power) + self._compute_residual_dct() ** 2 / self._power,
            self.penalty.diagonal * self._weights**2 - np.log(self.penalty.diagonal),
            -2 * np.log(self._compute_covariance_factor().diagonal()),
            (self._z - self._cleaned)[has_excess] ** 2 / excess,
            np.log1p(excess / self._build_detector().leave_one_out_variance),
            -2 * np.log(_OUTLIER_PROBABILITY) * self.is_outlier,
        )
        return float(-np.concatenate(deviances).sum() / 2)

    def estimate_variance_factor_above_floor(self) -> float:
        """Return the ratio, of 1 or more, of the error variance of the cells above the floor to the fitted one.

        Predictable zeros, as on closed days or before a launch, have no noise, and so lower the pooled variances.
        """
        values = self._grid.compute_means(self.transform(self._y))
        floor = self.transform.transformed_floor
        if np.mean(np.isclose(values, floor)) < _MIN_ZERO_FRACTION:
            return 1.0
        errors = self._compute_leave_one_out_errors()
        variance = self._build_detector().leave_one_out_variance / self.inflation
        errors = errors[values - errors > floor + FLOOR_MARGIN * np.sqrt(variance)]
        if len(errors) < _MIN_CELLS_ABOVE_FLOOR:
            return 1.0
        return max(float(winsorize_squares(errors**2).mean() / variance), 1.0)

    def compute_cleaned_rows(self) -> Array:
        """Return `y` from the grid's first row on, without the excess of its outliers."""
        z = self.transform(self._y[self._grid.first_row :])
        return self.transform.inverse_transform(z - (self._z - self._cleaned)[self._grid.row_cells])

    def predict_rows(self) -> Array:
        """Return each row's leave-one-out prediction on the Box-Cox scale, from the grid's first row on."""
        return np.asarray(self._z - self._compute_leave_one_out_errors())[self._grid.row_cells]

    def get_cleaned_series(self) -> tuple[Array, Array]:
        """Return the time and the value of each occupied cell, without outliers and the regressors' effects."""
        return self._inputs[:, TIME], self._cleaned

    @property
    def is_outlier(self) -> Array:
        """Whether each occupied cell's weight is below one half."""
        return np.asarray(self.outlier_variances > self._build_detector().leave_one_out_variance)

    @property
    def _is_fixed_effect(self) -> Array:
        return np.repeat([term.is_fixed_effect for term in self.terms], [term.width for term in self.terms])

    @property
    def _trend_column(self) -> int:
        is_linear = [isinstance(term.features, LinearTrend) for term in self.terms]
        return int(compute_column_offsets(self.terms)[is_linear.index(True)])

    def _compute_leave_one_out_errors(self) -> Array:
        residuals = self._z - self._design @ self._weights
        return self._build_detector().compute_leave_one_out_errors(residuals, self._z - self._cleaned)

    def _compute_residual_dct(self) -> Array:
        return np.asarray(self._grid.compute_dct(self._cleaned) - self._design_dct @ self._weights)

    def _extract_fixed_effects(self) -> None:
        """Estimate the fixed effects at low frequencies, and subtract them from the series.

        The likelihood gives the most weight to high frequencies, at which a lagged response is attenuated. So here no
        frequency has more weight than those of a long forecast.
        """
        power = self._power
        self._power = np.maximum(
            power, np.median(power[_LOW_FREQUENCIES] if len(power) > _LOW_FREQUENCIES.start else 0)
        )
        self._update_gram()
        self._fit_weights(penalty_updates=2 * _PENALTY_UPDATES, extra_rhs=self._add_replicate_equations())
        is_fixed = self._is_fixed_effect
        features = self._design[:, is_fixed]
        self.fixed_effects = FixedEffects(
            terms=tuple(term for term in self.terms if term.is_fixed_effect),
            feature_means=features.mean(axis=0),
            weights=self._weights[is_fixed],
            covariance=np.linalg.inv(self._compute_precision()[np.ix_(is_fixed, is_fixed)]),
        )

        effect = (features - self.fixed_effects.feature_means) @ self.fixed_effects.weights
        self._z = self._z - effect
        self._cleaned = self._cleaned - effect
        self._power = power
        self._design = self._design.compress(~is_fixed, axis=1)
        self._design_dct = self._design_dct.compress(~is_fixed, axis=1)
        self.terms = [term for term in self.terms if not term.is_fixed_effect]
        remaining_groups = np.unique(self.penalty.group[~is_fixed[self.penalty.row]])
        self.penalty = build_penalty(self.terms).replace_strengths(self.penalty.strengths[remaining_groups])
        self._update_gram()

    def _add_replicate_equations(self) -> Array | float:
        """Add the differences between rows at one time, which the cells' means cancel, to the Gram matrix.

        Return their right-hand side.
        """
        inputs = self._row_inputs[-_MAX_REPLICATE_ROWS:]
        replicates = Replicates.from_times(inputs[:, TIME])
        if not replicates.compute_deviations(inputs).round(9).any():
            return 0.0
        z = self.transform(self._y[-_MAX_REPLICATE_ROWS:])
        gram, rhs = replicates.compute_normal_equations(build_design(self.terms, inputs), z)
        self._gram: GramMatrix = GramMatrix(self._gram.lower + gram)
        return rhs

    def _update_gram(self) -> None:
        """Compute the Gram matrix of the design, whitened by the current expected power."""
        blocks = (self._design_dct[rows] / np.sqrt(self._power[rows, None]) for rows in split_rows(len(self._power)))
        self._gram = GramMatrix(np.asarray(sum(block.T @ block for block in blocks)))

    def _fit_weights(self, penalty_updates: int, extra_rhs: Array | float = 0.0) -> None:
        rhs = self._grid.compute_dct(self._cleaned) / self._power @ self._design_dct + extra_rhs
        for update in range(penalty_updates + 1):
            factor = self._gram.factorize(self.penalty, self._jitter)
            self._weights = factor.solve(rhs.copy())
            if update < penalty_updates:
                self.penalty = update_strengths(
                    _WHITENED, self.penalty, factor, self._weights, 0.0, _MAX_STRENGTH_RATIO
                )

    @property
    def _jitter(self) -> Array:
        """A diagonal against rounding errors. An unpenalised indicator that is never active gets a unit prior."""
        diagonal = self._gram.diagonal
        return np.where(self.penalty.diagonal > 0, 1e-12 * diagonal, 1e-8 * diagonal + (diagonal == 0))

    def _compute_precision(self) -> Array:
        matrix = self._gram.lower + np.diag(self._jitter)
        matrix[self.penalty.row, self.penalty.column] += self.penalty.entries
        return np.asarray(matrix)

    def _compute_covariance_factor(self) -> Array:
        """Return a lower triangular R such that RᵀR is the covariance of the weights."""
        return np.asarray(lapack.dtrtri(np.linalg.cholesky(self._compute_precision()), lower=True)[0])

    def _fit_variances(self) -> None:
        factor = self._compute_covariance_factor()
        blocks = (
            blas.dtrmm(1.0, factor, self._design_dct[rows].T, lower=True) for rows in split_rows(len(self._power))
        )
        leverages = np.concatenate([np.einsum("ij,ij->j", block, block) for block in blocks]) / self._power
        residuals = self._compute_residual_dct()
        dof = np.clip(1 - leverages, 0.05, 1)
        # The variances would be unbounded if the pseudo-counts outweighed the degrees of freedom.
        pseudo_counts = self._pseudo_counts * min(1.0, dof.sum() / 4 / self._pseudo_counts.sum())
        self.inflation = 1 / (1 - 2 * pseudo_counts.sum() / dof.sum())
        self.variances = estimate_variances(
            self._spectra, pseudo_counts, self.variances, residuals**2 + _MIN_POWER, dof
        )
        self._power = self.variances @ self._spectra

    def _detect_anomalies(self) -> None:
        """Add terms for level shifts, and remove bursts and outliers from the cleaned series."""
        detector = self._build_detector()
        residuals = self._z - self._design @ self._weights
        bursts = find_bursts(residuals) * self._may_be_outlier
        residuals -= bursts
        if self._add_shifts(detector.find_shifts(residuals, MAX_SHIFTS - len(self.shift_times))):
            residuals = self._z - bursts - self._design @ self._weights
        corrections, variances = detector.find_outliers(residuals, self._may_be_outlier)
        self._cleaned = self._z - bursts - corrections
        self.outlier_variances = variances + _BURST_VARIANCE_FACTOR * bursts**2

    def _add_shifts(self, cells: Sequence[int]) -> bool:
        """Add a step before each occupied cell that has none yet, and return whether any was added."""
        times = self._inputs[:, TIME]
        new_times = np.setdiff1d([(times[cell - 1] + times[cell]) / 2 for cell in cells], self.shift_times)
        if new_times.size:
            self.shift_times = np.concatenate([self.shift_times, new_times])
            self._add_term(DesignTerm.from_shape(TREND, LevelShifts(new_times), len(new_times)))
        return bool(new_times.size)

    def _add_seasonal_shifts(self) -> None:
        """Model a persistent change at some positions in a cycle, which would otherwise be a series of outliers."""
        for season, positions in self._season_positions:
            if season.period > _MAX_SHIFT_PERIOD or not self._may_shift:
                continue
            # The season's modulation would absorb part of a shift, so the season's terms are not subtracted.
            cells = np.array(find_seasonal_shifts(positions, self._fit_partial_residuals(season)))
            if cells.size:
                times = self._inputs[:, TIME]
                shifts = SeasonalShifts(season, positions[cells], (times[cells - 1] + times[cells]) / 2)
                self._cleaned = np.where(shifts(self._inputs).any(axis=1), self._z, self._cleaned)
                self._add_term(DesignTerm.from_shape(season.name, shifts, len(cells)))

    def _add_final_peak(self) -> None:
        """Model a seasonal peak that the history ends in, such as Advent, which would otherwise be a level shift."""
        for season, positions in self._season_positions[:1]:
            if season.period > _MIN_PEAK_PERIOD and len(positions) < _MAX_CONFOUNDED_CYCLES * season.period:
                cells = find_final_peak(self._inputs[:, TIME], self._fit_partial_residuals(season), season.period)
                self._add_spikes(season, np.unique(positions[cells]), cells)

    def _fit_partial_residuals(self, season: Season) -> Array:
        """Fit the weights, and return the series minus all terms but those of `season`."""
        self._fit_weights(penalty_updates=0)
        is_other = np.repeat([term.name != season.name for term in self.terms], [term.width for term in self.terms])
        return np.asarray(self._z - self._design @ (self._weights * is_other))

    def _add_recurring_spikes(self) -> None:
        """Model the outliers that recur in every cycle as part of the season."""
        leave_one_out_std = np.sqrt(self._build_detector().leave_one_out_variance)
        for season, positions in self._season_positions:
            corrections = (self._z - self._cleaned) * self._may_be_outlier
            spikes = find_recurring_spikes(positions, corrections)
            pairs = find_paired_spikes(positions, corrections / leave_one_out_std)
            spikes = np.append(spikes, np.setdiff1d(pairs, spikes))
            self._add_spikes(season, spikes, np.flatnonzero(np.isin(positions, spikes)))

    def _add_spikes(self, season: Season, spikes: Array, cells: Array) -> None:
        """Add an indicator for each of the positions `spikes`. The occupied `cells` are then never outliers."""
        if spikes.size:
            self._cleaned[cells] = self._z[cells]
            self.outlier_variances[cells] = 0
            self._may_be_outlier[cells] = False
            self._add_term(DesignTerm.from_shape(season.name, SeasonalSpikes(season, spikes), len(spikes)))

    def _build_detector(self) -> AnomalyDetector:
        return AnomalyDetector(self._grid, self._power)

    def _add_term(self, term: DesignTerm) -> None:
        self.terms.append(term)
        features = build_design([term], self._inputs)
        self._design = np.hstack([self._design, features])
        self._design_dct = np.hstack([self._design_dct, self._grid.compute_dct(features)])
        self.penalty = build_penalty(self.terms).replace_strengths(np.append(self.penalty.strengths, _INITIAL_STRENGTH))
        self._update_gram()
        self._fit_weights(penalty_updates=0)

    def _fit_box_cox_power(self) -> None:
        """Set the power to its posterior mean, which varies less than the mode, with the likelihood tempered by 1/2."""
        transform = self.transform
        values = transform.inverse_transform(np.clip(self._cleaned, self._z.min(), self._z.max()))
        candidates = np.column_stack([replace(transform, power=power)(values) for power in _BOX_COX_POWERS])
        coefficients = self._grid.compute_dct(candidates)
        weighted = coefficients / self._power[:, None]
        explained = self._compute_covariance_factor() @ (self._design_dct.T @ weighted)
        sums_of_squares = np.maximum(np.sum(coefficients * weighted, axis=0) - np.sum(explained**2, axis=0), 1e-9)
        log_jacobians = (_BOX_COX_POWERS - 1) * np.log((values + transform.shift) / transform.unit).sum()
        log_likelihoods = log_jacobians - len(values) / 2 * np.log(sums_of_squares)
        log_posterior = log_likelihoods / 2 - ((_BOX_COX_POWERS - 0.5) / 0.35) ** 2 / 2
        probabilities = softmax(log_posterior)
        mean_power = probabilities @ _BOX_COX_POWERS
        self.power_std = float(np.sqrt(probabilities @ (_BOX_COX_POWERS - mean_power) ** 2))
        self.transform = replace(transform, power=round(float(mean_power), 2))
        self._z = self._grid.compute_means(self.transform(self._y))
        self._cleaned = np.where(self.outlier_variances > 0, self.transform(values), self._z)
