"""The simulation of shards: `python -m tests.simulation.shards`.

It has the election's clock, network, processes and pods. A seed picks one of the `families`, and
from it a `history`: a `fleet` of replicas under a storm of `faults`, and then calm. Each `replica`
and its `work` run a real `Member` against a `store` of many Leases. `monitor` checks each replica
by itself, the `judge` checks owners and tokens, and the `save_checker` checks saves.
Each of the `rules`
is taken out in turn, to show that the checks have teeth.
"""
