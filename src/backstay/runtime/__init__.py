"""What the capabilities of one attempt at a run share. Begin with `order`, `run` and `journal`."""
