"""Equations: random inputs, solvers (NumPy and SciPy), residuals (PyTorch, differentiable) and symmetries."""
