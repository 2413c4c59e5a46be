"""Rollbeam beside its peers and a bare floor. docs/benchmarks.md has the method and the results."""
