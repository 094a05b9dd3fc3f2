"""Cutoffs and models as plain SQL, and the cases that check an installation of it."""
