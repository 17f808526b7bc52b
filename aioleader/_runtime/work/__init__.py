"""The application's code that runs under a term, with all that it starts.

A Lease must not be released while anything from its term still runs. So each task, thread call and
child process that such code starts is tracked, as one `Piece` in a tree of who started whom.

scope.py          `Work`: jobs and blocks, and the methods that stop them. Start here.
context.py        which `Work` the running code is inside
tree.py           which pieces run, and who started whom
pieces.py         the base class of pieces, the pieces that are tasks, and when to cancel each
introspection.py  facts about a task that asyncio has no public API for
threads.py        the pieces that are calls in a thread or a pool
processes.py      the pieces that are child processes
orphans.py        how we find a child's descendants after their parent has exited
procfs.py         what /proc says about other processes
stopping.py       the order and the timing in which pieces are stopped
uninterrupted.py  blocks that delay a voluntary stop, such as a shutdown
sys_exit.py       what `sys.exit()` does in a scheduled run, or in a thread of a job
hooks.py          how we learn that work has started a task, a thread or a process
callers.py        whether the application started it, or a library did so for itself
"""
