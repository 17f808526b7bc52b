"""`aioleader run`: a command that runs only while this process leads.

    pid1 (only as PID 1) -- supervisor -- guard -- the command's process group

The supervisor holds the Lease. The guard is a helper process that starts the command, and kills it
before the Lease can expire. The supervisor talks to it through `guard_client`.
"""
