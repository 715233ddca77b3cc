"""The readers of each kind of file. `images`, `tables`, `tars` and `arrays` each turn files into a `Source`."""
