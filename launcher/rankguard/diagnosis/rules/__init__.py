"""Each rule takes a snapshot, and gives a verdict or None."""
