class Error(Exception):
    """The base of every error that Shardkeep raises."""

    __module__ = "shardkeep"
