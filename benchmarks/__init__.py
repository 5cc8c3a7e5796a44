"""Checks tensight's results and measures it against its peers. Run `python -m benchmarks --help`."""
