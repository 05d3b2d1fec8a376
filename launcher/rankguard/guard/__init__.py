"""The part that runs inside ranks: the public API, the barrier and the framework hooks.

Standard library only, Python 3.8 and later. It uses a framework only once the script has
imported it. A hook that fails steps aside with one warning; it never takes the job down.
"""
