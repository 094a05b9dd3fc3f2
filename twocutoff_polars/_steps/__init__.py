"""Steps: functions that keep the rows of a frame and add columns."""
