"""Describes and loads an optimizer: its groups, its state, and its masters."""
