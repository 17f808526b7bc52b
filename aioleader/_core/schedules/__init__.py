"""Decides when schedules run. Start with `planner.py`, which explains how it is driven."""
