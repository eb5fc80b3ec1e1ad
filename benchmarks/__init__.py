"""Timings and memory, side by side with ReLU and naive implementations."""
