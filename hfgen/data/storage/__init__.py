"""Where bytes come from: folders, zip archives and Hub repositories, all as lists of files."""
