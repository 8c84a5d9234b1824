"""The error of a model that `partial_fit` has not trained to the minimum of its loss."""

import numpy as np

from phifit.engine.threads import ThreadPool
from phifit.fitting.calibration.epistemic_variance import EpistemicVariance, build_member_problem
from phifit.fitting.calibration.sample import CalibrationSample
from phifit.fitting.calibration.validation import predict_rows
from phifit.graph.node import Array


def estimate_optimization_variances(
    epistemic_variance: EpistemicVariance, sample: CalibrationSample, thread_pool: ThreadPool
) -> Array:
    """Return each output's mean squared change, on the link scale, under a Gauss-Newton step on all rows so far.

    The Laplace approximation assumes a minimum, which one pass of Adam over each batch does not reach.
    """
    task = sample.job.task
    rows = sample.rows
    member = epistemic_variance.ensemble.primary_member
    posterior = epistemic_variance.posteriors[0][1]
    problem = build_member_problem(member, task, sample.scaled_rows, thread_pool)
    loss_gradient = problem.compute_loss_and_gradient(posterior.theta)[1]
    changes = posterior.compute_newton_changes(
        loss_gradient + member.result.penalty.compute_gradient(posterior.theta), rows, thread_pool
    )
    # The step overshoots where the loss is far from quadratic, as a quantile's is. The residuals bound the error.
    table = predict_rows(epistemic_variance, sample, rows, thread_pool)
    residuals = table["residual"] / task.likelihood.compute_moments(table["output"])[1]
    return np.asarray(np.fmin(rows.weights @ changes**2, rows.weights @ residuals**2) / rows.total_weight)
