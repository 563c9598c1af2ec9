"""Benchmarks. They take minutes and need an idle machine, so no test runs them."""
