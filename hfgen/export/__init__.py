"""`hfgen export`: models that run without hfgen. Each family has its own exporters."""
