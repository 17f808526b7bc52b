"""The protocol for one Lease: `Campaign` and its parts."""
