"""`shardkeep import` for the formats that hold pickles. See docs/reference/import.md."""
