"""Arithmetic on arrays. Nothing here imports Polars, so that it is safe in any worker."""
