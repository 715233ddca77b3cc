"""Inference, saving and loading, model cards."""
