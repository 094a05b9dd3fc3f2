"""Cutoffs that vary with the patient."""
