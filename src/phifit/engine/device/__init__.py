"""The GPU executor, which compiles graphs with JAX. Only `runtime` can be imported without JAX."""
