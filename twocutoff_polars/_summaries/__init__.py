"""Summaries: functions that give one row per group and item."""
