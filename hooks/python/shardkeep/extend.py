"""Teaching Shardkeep an engine or a framework. See docs/reference/extend.md."""

from shardkeep._core.handle import Callers
from shardkeep._core.uploads import local_folder
from shardkeep._engines.engine import Engine
from shardkeep._engines.pieces import Piece, Shard, Slot, Stepped
from shardkeep._engines.registry import register_engine
from shardkeep._engines.weights import FlatWeight, Weight
from shardkeep._engines.wrappers import layers, register_wrapper
from shardkeep._extension.averages import Averages, ShardedWeights
from shardkeep._extension.checkpoint import Checkpoint
from shardkeep._extension.document import Document
from shardkeep._extension.integration import Integration, Omit, Progress, copy_without_autocast
from shardkeep._extension.model import Model
from shardkeep._extension.untrained import Untrained
from shardkeep._ffi.abi import Moment
from shardkeep._ffi.one_file import is_one_file
from shardkeep._tracked.random_streams import RandomStates
from shardkeep._unwrap.view import bare_module
from shardkeep._unwrap.writing import run_on_lowest

__all__ = [
    "Averages",
    "Callers",
    "Checkpoint",
    "Document",
    "Engine",
    "FlatWeight",
    "Integration",
    "Model",
    "Moment",
    "Omit",
    "Piece",
    "Progress",
    "RandomStates",
    "Shard",
    "ShardedWeights",
    "Slot",
    "Stepped",
    "Untrained",
    "Weight",
    "bare_module",
    "copy_without_autocast",
    "is_one_file",
    "layers",
    "local_folder",
    "register_engine",
    "register_wrapper",
    "run_on_lowest",
]
