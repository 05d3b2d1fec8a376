"""Job files, hostfiles and flags, read into a frozen `Job`. Every error says where and what to do."""
