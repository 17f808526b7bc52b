"""`aioleader run`: a command that runs only while this process leads.

    pid1 (only as PID 1) -- supervisor -- guard -- the command's process group

The supervisor holds the Lease, and talks to the guard through `guard_client`.
"""
