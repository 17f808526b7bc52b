"""The harness of the tests and benchmarks. It imports neither pytest nor aioleader."""
