"""A seeded simulation of the real state machine under faults: `python -m tests.simulation`.

`history` draws candidates and faults from a seed. `replica` drives a `Campaign` as the runtime
does, and `client_go` follows client-go's rules; both reach the `store` over a `link`. The `judge`
checks what they do against what really happened. `mutants` shows that the checks have teeth.
"""
