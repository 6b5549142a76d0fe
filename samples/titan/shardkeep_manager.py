"""A checkpoint manager for torchtitan 0.4. Copy this file, and name it in your configuration:

config.checkpointer = ShardkeepManager.Config(interval=500, async_mode="async")
"""

from dataclasses import dataclass, replace
from typing import Any

from torchtitan.components.checkpointer.base import MODEL
from torchtitan.components.checkpointer.dcp import AsyncMode, CheckpointManager
from torchtitan.tools import filesystem

from shardkeep import dcp


class ShardkeepManager(CheckpointManager):
    """torchtitan still decides when to save and what to keep, and handles Hugging Face's files."""

    # torchtitan builds the class that declares the Config, so this cannot be inherited.
    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        pass

    def __init__(self, config: Config, **parts: Any) -> None:
        # For its asynchronous modes it would make a second process group and a staging buffer.
        super().__init__(replace(config, async_mode="disabled"), **parts)  # type: ignore[call-arg]
        if config.async_mode != "disabled":
            self.async_mode = AsyncMode.ASYNC

    def dcp_save(
        self, state_dict: dict[str, Any], checkpoint_id: str, async_mode: AsyncMode, **options: Any
    ) -> Any:
        if options.get("to_hf"):
            return super().dcp_save(state_dict, checkpoint_id, async_mode, **options)
        save = dcp.save if async_mode == AsyncMode.DISABLED else dcp.async_save
        return save(state_dict, checkpoint_id=checkpoint_id)

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, **options: Any) -> None:
        if options["from_hf"]:
            super()._load_checkpoint(states, checkpoint_id, **options)
            return
        state_dict = self._flattened_model_states_sd(states)
        dcp.load(state_dict, checkpoint_id=checkpoint_id)
        states[MODEL].load_state_dict(state_dict)

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        """torchtitan looks for DCP's `.metadata`, and deletes a folder without it as unfinished."""
        is_shardkeeps: bool = filesystem.isfile(filesystem.join(checkpoint_dir, "shardkeep.json"))
        return is_shardkeeps or super()._is_resumable_checkpoint(checkpoint_dir)
