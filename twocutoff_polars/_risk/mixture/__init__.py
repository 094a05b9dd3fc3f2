"""Stage 1: the Gaussian mixture."""
