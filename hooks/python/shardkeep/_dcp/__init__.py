"""What is behind `shardkeep.dcp`."""
