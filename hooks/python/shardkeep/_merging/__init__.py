"""`shardkeep export --merge-adapter`, which PEFT's own code does."""
