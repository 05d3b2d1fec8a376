"""The recipes, installed as `rankguard.recipes`. Each folder is data, not a module."""
