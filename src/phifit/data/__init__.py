"""Input validation, type inference, and the encoding of arrays and data frames as floats."""
