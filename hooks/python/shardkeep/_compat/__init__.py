"""Where other libraries have no hook or no public name, and Shardkeep reaches into them."""
