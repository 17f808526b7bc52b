"""A seeded simulation of the real state machine under faults: `python -m tests.simulation`.

A *history* is one simulated run. Its seed picks one of the `families`, which are kinds of history.
A `fleet` of processes then meets random `faults`, or one of the scripted `scenarios`.

    replica, work   run the real `Campaign` as the runtime does
    client_go       is a model of client-go's elector
    store, link     are the API server's Lease, and the network that leads to it
    monitor         checks the promises that one replica keeps by itself
    judge           checks the promises that span processes, such as one leader at a time
    knowledge       records the terms as they really were, and what each process saw of them
    limits          lists the limits in docs/guarantees.md, which alone can excuse a broken promise
    rules, mutants  take each safety rule out of the core, to show that a check then fails
    scripted        is the same world without random faults, for the tests in tests/core

In some families the work has `jobs` that save. They meet `save_faults`, and `save_checker`,
`copies` and `slots` check them. In others the processes run in `pods`, and meet `pod_faults`.
"""
