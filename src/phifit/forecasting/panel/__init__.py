"""Forecasting of a panel: many series on one time axis, which share what helps.

`fit.fit_panel_model` is the entry point. `keys` identifies the series of each of the `rows`, and the `specification`
has the terms that all series use. `effects` estimates each series' `transforms`, and the weights of those terms by
`pooling`. A `bank` of Kalman filters then tracks the trend and the shortest season. A shared `autoregression`
corrects their forecasts, and `calibration` scales the intervals of the `model`.
"""
