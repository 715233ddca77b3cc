"""Tables of sensors, as people keep them."""
