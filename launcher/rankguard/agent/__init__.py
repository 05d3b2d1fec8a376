"""The part that runs on each host: it reads slots, forwards output, probes and cleans up.

Standard library only, Python 3.8 and later. `boot` installs it, `main` is its loop, and `shim`
is the separate process that stands between the launcher and each rank's command.
"""
