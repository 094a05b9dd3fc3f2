"""One risk model for all sites of a biomarker, from which each site departs as far as its rows show."""
