"""`shardkeep import` for the formats that hold pickles. See docs/import.md."""
