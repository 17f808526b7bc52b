"""The simulation of choosing the leader: `python -m tests.simulation.choices`.

It is the election's simulation, with all its faults and checks. Here each `replica` of the `fleet`
may have a rank and a check, and further `faults` invite, terminate and flip answers; `scenarios`
set up races. `monitor` and `requests` check the choices' own rules. A `history` goes on past its
first leader, until the right one leads and all is at rest. `rules` has the mutants.
"""
