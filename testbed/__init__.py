"""What the tests and the benchmarks both stand on: random-weight models, local ranks, peers and counters."""
