"""The structure of a step's trees, which lets a later job restore them without a target."""

import contextlib
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import msgspec
import numpy as np

from muster.checkpointing import _layout
from muster.checkpointing._adapters import _orbax
from muster.checkpointing._layout import Path

_VALUES = {kind.__name__: kind for kind in (bool, int, float, str)}
_EMPTIES = {kind.__name__: kind for kind in (dict, list, tuple, type(None))}


class TreeLeaf(msgspec.Struct, array_like=True, frozen=True):
    path: Path  # It starts with the item's name.
    kind: Literal["jax", "numpy", "numpy_scalar", "bool", "int", "float", "str"]
    dtype: str = ""
    shape: tuple[int, ...] = ()  # As for `Spec`, a typed PRNG key has that of its raw data.
    key_impl: str | None = None
    sharding: int | None = None  # An index into the outline's list.

    @property
    def name(self) -> str:
        return _layout.dotted(self.path)

    @property
    def is_value(self) -> bool:
        return self.kind in _VALUES

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(_VALUES[self.kind]) if self.is_value else _layout.dtype_from(self.dtype)

    def target(self, sharding: Any = None) -> Any:
        """What makes a restore give this leaf as it was saved, or with another sharding."""
        if self.is_value:
            return _VALUES[self.kind]()
        if self.kind != "jax":
            return np.broadcast_to(np.zeros((), self.numpy_dtype), self.shape)
        data = jax.ShapeDtypeStruct(self.shape, self.numpy_dtype)
        if self.key_impl:
            data = jax.eval_shape(lambda d: jax.random.wrap_key_data(d, impl=self.key_impl), data)
        return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=sharding)


class TreeOutline(msgspec.Struct):
    leaves: list[TreeLeaf]
    empties: list[tuple[Path, str]]
    shardings: list[str | None]  # In Orbax's notation.

    @classmethod
    def of(cls, trees: Mapping[str, Any]) -> "TreeOutline":
        """Raises `TypeError` for a leaf that only a handler of the user's could store."""
        outline, numbers = cls([], [], []), dict[Any, int]()
        for keys, node in jax.tree_util.tree_flatten_with_path(trees, _orbax.is_empty_node)[0]:
            path = _layout.path_of(keys)
            if _orbax.is_empty_node(node):
                kind = "dict" if isinstance(node, Mapping) else type(node).__name__
                outline.empties.append((path, kind if kind in _EMPTIES else "NoneType"))
            elif type(node) in _VALUES.values():
                outline.leaves.append(TreeLeaf(path, type(node).__name__))  # type: ignore[arg-type]
            elif isinstance(node, jax.Array | np.ndarray | np.generic):
                spec: Any = _layout.spec_of(path, node)
                number = None
                if isinstance(node, jax.Array):
                    number = numbers.setdefault(node.sharding, len(numbers))
                leaf = TreeLeaf(path, spec.kind, spec.dtype, spec.shape, spec.key_impl, number)
                outline.leaves.append(leaf)
            else:
                raise TypeError(f"{_layout.label(path)} is a {type(node).__name__}")
        records = map(_orbax.from_jax_sharding, numbers)
        outline.shardings = [record and record.to_serialized_string() for record in records]
        return outline

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    @classmethod
    def decode(cls, data: bytes) -> "TreeOutline":
        return msgspec.msgpack.decode(zlib.decompress(data), type=cls)

    def leaves_of(self, item: str) -> dict[str, TreeLeaf]:
        return {leaf.name: leaf for leaf in self.leaves if leaf.path[0] == item}

    def sharding_of(self, leaf: TreeLeaf) -> Any:
        """Orbax's record of the leaf's sharding, or None."""
        text = None if leaf.sharding is None else self.shardings[leaf.sharding]
        return text and _orbax.from_serialized_string(text)

    def plain(self, item: str, value_of: Callable[[TreeLeaf], Any]) -> Any:
        """The item as dicts and lists, which is how Orbax restores it without a target."""
        nodes = [(leaf.path, value_of(leaf)) for leaf in self.leaves_of(item).values()]
        nodes += [(path, _EMPTIES[kind]()) for path, kind in self.empties if path[0] == item]
        return _layout.plain_tree(nodes, []).get(item, {})


def named_leaves(item: str, tree: Any) -> dict[str, Any]:
    """The leaves of an item's tree, in order, under the names that the outline gives them."""
    pairs, _ = jax.tree_util.tree_flatten_with_path({item: tree})
    return {_layout.dotted(_layout.path_of(keys)): leaf for keys, leaf in pairs}


def without_foreign_leaves(trees: dict[str, Any]) -> dict[str, Any]:
    """The trees, with None for each leaf that only a handler of Orbax's could store."""

    def own(keys: Any, leaf: Any) -> Any:
        if type(leaf) in _VALUES.values() or isinstance(leaf, jax.Array | np.ndarray | np.generic):
            with contextlib.suppress(TypeError):
                _layout.spec_of(_layout.path_of(keys), leaf)
                return leaf
        return None

    return dict(jax.tree.map_with_path(own, trees))


class Outliner:
    """Draws an outline only when the structure has changed, since it runs at every save."""

    def __init__(self) -> None:
        self._drawn: tuple[Any, TreeOutline, bytes] | None = None
        self.shardings: dict[tuple[str, tuple[int, ...]], Any] = {}  # By name and shape.

    def draw(self, trees: Mapping[str, Any]) -> tuple[Any, TreeOutline, bytes]:
        """Returns the trees' `PyTreeDef`, their outline, and that as bytes."""
        leaves, treedef = jax.tree.flatten(trees)
        signature = treedef, list(map(_token, leaves))
        if not self._drawn or self._drawn[0] != signature:
            outline = TreeOutline.of(trees)
            # A state whose leaves come and go must not make this grow.
            last = self._drawn[1].leaves if self._drawn else outline.leaves
            keys = {(leaf.name, leaf.shape) for leaf in last} & self.shardings.keys()
            self.shardings = {key: self.shardings[key] for key in keys}
            self._drawn = signature, outline, outline.encode()
            self.note(outline.leaves, leaves)
        return treedef, *self._drawn[1:]

    def note(self, leaves: list[TreeLeaf], values: list[Any]) -> None:
        """Remembers shardings that suit this job's devices."""
        for leaf, value in zip(leaves, values, strict=True):
            if isinstance(value, jax.Array):
                self.shardings[leaf.name, leaf.shape] = value.sharding


def _token(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf.aval, leaf.sharding
    return (leaf.dtype, leaf.shape) if isinstance(leaf, np.ndarray) else type(leaf)
