"""The memory that a run takes on each GPU, worked out from its recipe and its model's configuration alone."""
