"""Where torch has no hook, or not in every version, and the adapter reaches into it."""
