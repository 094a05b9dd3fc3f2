"""Between Polars frames and arrays: roles, reading columns, groups and lazy execution."""
