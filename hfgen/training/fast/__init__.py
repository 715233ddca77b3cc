"""The fast path of a run: its pieces, the checks that admit them, and the ways back to the plain path."""
