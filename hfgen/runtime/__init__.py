"""Devices, precision, processes, CUDA graphs and random streams."""
