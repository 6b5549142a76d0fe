"""Core's calls with Python's types, and the state that goes to it and comes from it."""
