"""What is particular to each engine, including all use of their private names."""
