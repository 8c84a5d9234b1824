"""The native executor, which lowers a graph to a tape of calls to shape-generic kernels."""
