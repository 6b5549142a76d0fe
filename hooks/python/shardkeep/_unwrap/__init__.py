"""A sharded model as one rank sees it whole, without a collective."""
