"""What `shardkeep.extend` offers to the adapter of a framework."""
