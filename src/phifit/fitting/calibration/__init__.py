"""Calibration of standard deviations, confidence intervals and prediction intervals on out-of-sample errors."""
