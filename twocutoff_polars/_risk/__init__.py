"""The risk model of one group: a mixture, a logistic regression as the base margin, and boosted trees."""
