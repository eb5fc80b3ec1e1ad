"""Weights, statistics and config; one family a file, over one base."""
