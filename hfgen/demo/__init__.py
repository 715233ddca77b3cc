"""`hfgen demo`: a Gradio page on which to try a model of images."""
