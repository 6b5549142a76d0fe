"""Has a strategy plugin shard a model's training: `Keeper.shard`."""
