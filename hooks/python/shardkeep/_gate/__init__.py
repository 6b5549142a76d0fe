"""Takes the trainer's collectives through core's gate. See docs/internals/gate.md."""
