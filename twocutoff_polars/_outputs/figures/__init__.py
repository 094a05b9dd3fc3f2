"""The figures. They draw summaries, and compute no statistic."""
