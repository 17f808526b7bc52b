"""The simulation of choosing the leader: `python -m tests.simulation.choices`.

It is the election's simulation, with all its faults and checks. Here each `replica` of the `cast`
may have a rank and a check, and further `faults` invite, terminate and flip answers; `ambushes`
set up races. `conduct` and `requests` check the choices' own rules. A `history` goes on past its
first leader, until the right one leads and all is at rest. `rules` has the mutants.
"""
