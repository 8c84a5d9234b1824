"""Composable feature functions: bases, layers, activations, combinators and user-defined formulas."""
