"""Reaches the hosts: starts an agent on each, and carries messages to and from it."""
