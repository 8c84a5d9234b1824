"""The Numba kernels, which are imported only to compile one that is not in the cache.

A factory function returns the kernel for one variant (a dtype, a block shape). `cache.get_kernel_address` looks it up
by the string "<module>.<factory>".
"""
