"""What the capabilities of one run share."""
