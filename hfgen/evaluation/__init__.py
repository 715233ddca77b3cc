"""Scoring a model or its samples against data: feature networks, cached reference statistics, and reports."""
