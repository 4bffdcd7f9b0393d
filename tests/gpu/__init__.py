"""`make test-gpu`: a selection of the tests, and the benchmarks, fitted to this machine's GPUs."""
