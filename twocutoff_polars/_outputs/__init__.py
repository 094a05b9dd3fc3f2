"""Outputs: the DuckDB mirror, figures and the report."""
