"""Where prepared data loaders are in their epochs, and how they get back there."""
