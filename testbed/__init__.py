"""Real hosts for the tests and benchmarks, made from Linux namespaces on one machine."""
