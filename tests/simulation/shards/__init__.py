"""The simulation of shards: `python -m tests.simulation.shards`.

It has the election's clock, network, processes and pods. A seed picks one of the `families`, and
from it a `history`: a `fleet` of replicas that meets random `faults`, and then runs without any.
Each `replica` and its `work` run a real `Member` against a `store` of many Leases. `monitor` checks
each replica by itself, the `judge` checks owners and tokens, and the `save_checker` checks saves.
`mutants` takes each of the `rules` out of the core, to show that a check then fails.
"""
