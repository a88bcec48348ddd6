"""All that the adapters import from Orbax's private modules."""

from orbax.checkpoint._src.asyncio_utils import run_sync
from orbax.checkpoint._src.futures.future import signals_namespace
from orbax.checkpoint._src.metadata.array_metadata_store import Store as ArrayMetadataStore
from orbax.checkpoint._src.metadata.sharding import from_jax_sharding, from_serialized_string
from orbax.checkpoint._src.metadata.tree import build_default_tree_metadata
from orbax.checkpoint._src.path.atomicity import on_commit_callback as commit
from orbax.checkpoint._src.tree.utils import is_empty_node
from orbax.checkpoint.checkpoint_manager import _get_args_for_key as args_classes_for
from orbax.checkpoint.experimental.v1._src.context.context import get_context
from orbax.checkpoint.experimental.v1._src.handlers.json_handler import MetricsHandler
from orbax.checkpoint.experimental.v1._src.handlers.registration import resolve_handler_for_save
from orbax.checkpoint.experimental.v1._src.handlers.types import typestr
from orbax.checkpoint.experimental.v1._src.serialization.array_leaf_handler import ArrayMetadata
from orbax.checkpoint.experimental.v1._src.serialization.numpy_leaf_handler import NumpyMetadata

__all__ = [
    "ArrayMetadata",
    "ArrayMetadataStore",
    "MetricsHandler",
    "NumpyMetadata",
    "args_classes_for",
    "build_default_tree_metadata",
    "commit",
    "from_jax_sharding",
    "from_serialized_string",
    "get_context",
    "is_empty_node",
    "resolve_handler_for_save",
    "run_sync",
    "signals_namespace",
    "typestr",
]
