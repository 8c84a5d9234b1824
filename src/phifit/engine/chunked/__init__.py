"""Out-of-core datasets, whose chunks are computed locally or on Dask's workers."""
