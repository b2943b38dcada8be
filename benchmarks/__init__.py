"""Benchmarks. `python -m benchmarks` sets paperlib against what a researcher would use instead."""
