"""Equations: solvers and residuals."""
