"""One module for each kind of file, each with a `read(files, settings)` that returns a `Source`."""
