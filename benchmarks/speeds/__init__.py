"""The parts of `benchmarks/speed`. Each measures one thing, and rewrites one table."""
