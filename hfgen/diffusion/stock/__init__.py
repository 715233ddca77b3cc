"""Diffusers' own networks and pipelines: training them with hfgen's methods, and saving them as they came."""
