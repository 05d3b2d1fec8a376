"""The run directory, written and read. `docs/running.md` describes its format."""
