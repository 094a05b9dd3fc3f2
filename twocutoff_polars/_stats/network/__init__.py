"""Borrowing across the sites of one biomarker."""
