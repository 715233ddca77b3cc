"""Other projects' snapshots as hfgen pipelines."""
