"""Typed settings shared by all methods, and how they are read."""
