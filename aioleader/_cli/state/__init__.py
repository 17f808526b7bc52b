"""`aioleader state`: the checkpoints and the records of schedules that are saved in Leases."""
