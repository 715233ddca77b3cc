"""Noise levels, preconditioning and solvers."""
