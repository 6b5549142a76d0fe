"""What only Lightning 2.5 needs."""

from shardkeep._compat import versions


def with_default(weights_only: bool | None, module: str) -> bool | None:
    """It has no such argument, and trusts every checkpoint. `module` is any of its own."""
    is_older = versions.is_before(versions.of(module.partition(".")[0]), "2.6")
    return False if weights_only is None and is_older else weights_only
