"""The risk model of one group: a mixture, a logistic start and boosted trees."""
