"""The DuckDB mirror. Its tables, views and macros are defined in sql/."""
