"""A tracked model: its weights, buffers and extra state, and copies of it."""
