"""Sampling from diffusion and flow models."""
