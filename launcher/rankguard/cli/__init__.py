"""Arguments and rendering: the only package that prints.

Commands import what they need when they run, so that `--help` and `plan` start quickly.
"""
