"""Scores, from tensors."""
