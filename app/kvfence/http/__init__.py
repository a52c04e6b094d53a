"""The HTTP door onto the pipeline."""
