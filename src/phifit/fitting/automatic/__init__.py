"""The models for `features=None` and `features="additive"`, composed from statistics of the data."""
