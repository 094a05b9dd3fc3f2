"""The command `twocutoff`: a thin layer over the public functions."""
