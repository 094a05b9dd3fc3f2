"""Partial pooling: what the sites of one biomarker borrow from each other."""
