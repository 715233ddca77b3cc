"""Observations, and the samplers of a posterior."""
