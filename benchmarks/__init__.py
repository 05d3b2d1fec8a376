"""Measurements of rankguard beside its peers. `docs/performance.md` has the results."""
