"""The fused group norm."""
