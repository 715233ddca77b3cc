"""Noise levels and solvers."""
