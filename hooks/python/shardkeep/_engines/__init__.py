"""What is particular to each engine. engine.py has the protocol, and registry.py the list."""

from shardkeep._compat.internals import require

# Before the modules here import some of them.
require("tensors and modules")
