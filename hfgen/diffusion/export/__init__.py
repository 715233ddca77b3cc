"""Diffusion and flow models as Diffusers' own classes, and as ONNX graphs."""
