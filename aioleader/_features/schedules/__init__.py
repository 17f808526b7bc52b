"""Schedules: the job that runs one, its tries, and its report."""
