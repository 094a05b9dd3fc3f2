"""Registries that no single machine holds: Parquet partitioned by site, worked site by site."""
