"""The scikit-learn estimators: thin adapters over `fitting/`, `forecasting/` and `dynamics/`."""
