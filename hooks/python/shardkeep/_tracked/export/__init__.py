"""What a model's own saving code would write, in a form that a save can store."""
