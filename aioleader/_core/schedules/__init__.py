"""The decisions of schedules. `planner.py` is the way in, and opens with how to drive it."""
