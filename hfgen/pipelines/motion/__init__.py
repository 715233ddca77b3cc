"""Predicting motion from files, and showing it."""
