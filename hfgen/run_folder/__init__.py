"""The files of a run: its folder, its record, its checkpoints and its lock."""
