"""The run loop: preflight, launch, watch, judge, clean up, and restart."""
