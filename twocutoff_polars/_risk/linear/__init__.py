"""The logistic regression that the trees start from."""
