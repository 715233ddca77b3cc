"""One module for each method: its settings, phases and losses, and how it is exported."""
