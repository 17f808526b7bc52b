"""Simulates keyed locks: short calls of `leader(key=...)`, whose last holder deletes the Lease.

Beside the calls run ordinary candidates. Like those of commit 1837843 they know nothing of keys, so
they take every deletion for an outside one. The judge is that of elections.
"""
