"""Job files, hostfiles and flags, read into a frozen `Job`."""
