"""Summaries, plots and histories of learned parameters, and uncertainty scores."""
