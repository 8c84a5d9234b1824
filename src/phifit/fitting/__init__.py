"""The pipeline from data and a feature function to a `FittedModel`.

`fit.fit_model` is the entry point. It runs these steps:

1. `data_loading.read_job` encodes the data and returns a `Job`: the rows, their `Task` and the `FitOptions`.
2. `averaging.fit_ensemble`, or a search in `automatic/`, returns an `Ensemble`. For each member it calls
   `fit_member`, which builds a `Network` and passes its `Problem` to `solve_problem`.
3. `calibration/` calibrates the intervals, and `diagnostics` checks the result.

`model.FittedModel` then predicts, and uses `explain/` for gradients, components and the summary.
"""
