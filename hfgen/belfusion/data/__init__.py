"""Motion capture: files to clips, clips to one format, and windows of them to train on."""
