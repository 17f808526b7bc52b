"""A seeded simulation of the real state machine under faults: `python -m tests.simulation`.

A seed picks one of the `families`, and from it a `history`: a `fleet` of processes, and a storm of
`faults` or one of the `scenarios`. A `replica` and its `work` run a `Campaign` as the runtime does,
and `client_go` follows client-go's rules; both reach the `store` over a `link`. `monitor` and the
`judge` check what they do against what really happened, and excuse only the stated `limits`.
`mutants` takes out each of the `rules`, to show that the checks have teeth.

Where the work has `jobs` that save, they meet `save_faults`, and the `save_checker`, `copies` and
`slots` check them. Where the processes run in `pods`, they meet `pod_faults`.
"""
