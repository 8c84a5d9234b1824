"""Out-of-core input: opening it as chunks of rows, and inferring its schema in one pass."""
