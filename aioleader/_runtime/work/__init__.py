"""The application's code that runs under a term, with all that it starts.

scope.py          `Work`: jobs and blocks, and the calls that stop them
context.py        which work the running code is inside
tree.py           which pieces run, and who started whom
pieces.py         the pieces that are tasks, and when each is due to be cancelled
introspection.py  what asyncio does not say about a task
threads.py        the pieces that are calls in a thread or a pool
processes.py      the pieces that are child processes
stopping.py       the order and the timing in which pieces are stopped
uninterrupted.py  blocks that hold back a voluntary stop
hooks.py          how we learn that work has started a task, a thread or a process
callers.py        whether the application started it, or a library did so for itself
"""
