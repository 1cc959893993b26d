"""Typed jobs, the processes that run them here or behind Dask, and the folder that keeps their outcomes."""
