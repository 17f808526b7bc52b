"""`aioleader state`: the checkpoints and the schedules' marks in a Lease."""
