"""What a state is made of, without its values. It serves until a shape or a sharding changes."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from muster.checkpointing import _layout
from muster.checkpointing._layout import Box, Cut, Outline, Part, Path, ShardingRecord, Spec
from muster.checkpointing._pytree import _recipes
from muster.runtime import _internal as _runtime

_LONGEST_NAME = 16_000  # Tensorstore's keys take 65,535 bytes, and a character up to four.


def signature(leaves: list[Any]) -> list[Any]:
    """Equal for two states exactly if one plan serves both. It runs at every save: keep it fast."""
    plain = _runtime.PlainArray
    return [(x.aval, x.sharding, x.committed) if type(x) is plain else _token(x) for x in leaves]


def _token(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | jax.Ref) and not isinstance(leaf, jax.core.Tracer):
        return type(leaf), leaf.shape, leaf.dtype, leaf.sharding
    if isinstance(leaf, np.ndarray | np.generic):
        return type(leaf), leaf.dtype, leaf.shape
    return None if _layout.is_value(leaf) else (type(leaf), _layout.is_function(leaf))


class Structure:
    """A leaf's *position* is its place among the flattened leaves of this process's state."""

    def __init__(self, state: Any, processes: int, is_foreseen: bool = False) -> None:
        """The arrays of a state that `is_foreseen` may be abstract, or be donated meanwhile."""
        self.treedef: Any
        pairs, self.treedef = jax.tree_util.tree_flatten_with_path(state)
        values = [leaf for _, leaf in pairs]
        self.signature = signature(values)
        spec_of = _layout.spec_of
        if is_foreseen:
            self.signature = list(map(_foreseen_token, values, self.signature))
            spec_of = _foreseen_spec
        self.paths = [_layout.path_of(keys) for keys, _ in pairs]
        _check_names(self.paths)
        self.specs = {
            i: spec_of(path, value)
            for i, (path, value) in enumerate(zip(self.paths, values, strict=True))
            if type(value) is _runtime.PlainArray or not _layout.is_function(value)
        }
        self.positions = {self.paths[i]: i for i in self.specs}
        self._refs = [i for i, spec in self.specs.items() if spec.ref]
        self._keys = [i for i, spec in self.specs.items() if spec.key_impl]

        arrays = [i for i, spec in self.specs.items() if spec.kind == "jax"]
        self.immutable = set(arrays) - set(self._refs)
        values = self._open_refs(values)
        self._places = {i: (values[i].sharding, _is_committed(values[i])) for i in arrays}
        values = self._open_keys(values)
        self._data_shardings = {i: values[i].sharding for i in arrays}
        # For each array, the addressable shards that hold each box.
        self.shards: dict[int, dict[Box, list[int]]] = {}
        seen: dict[Any, dict[Box, list[int]]] = {}
        for i in arrays:
            key = values[i].sharding, values[i].shape
            self.shards[i] = seen[key] if key in seen else seen.setdefault(key, _shards(values[i]))

        shardings = self._data_shardings
        shared = {i for i in arrays if processes == 1 or not shardings[i].is_fully_addressable}
        self.outline = self._outline(self.specs, shared, _empties(state))

    def _open_refs(self, values: list[Any]) -> list[Any]:
        for i in self._refs:
            values[i] = _runtime.array_in(values[i])
        return values

    def _open_keys(self, values: list[Any]) -> list[Any]:
        for i in self._keys:
            values[i] = jax.random.key_data(values[i])
        return values

    def unwrap(self, values: list[Any]) -> list[Any]:
        """Replaces references and typed PRNG keys by the plain arrays in them, in place."""
        return self._open_keys(self._open_refs(values))

    def local_sharding(self, position: int) -> ShardingRecord:
        return _layout.describe_sharding(*self._places[position], True)

    def stage(self, paths: Iterable[Path]) -> Outline:
        """An outline of some arrays on this process's devices, as leaves of the whole job."""
        positions = [self.positions[path] for path in paths]
        return self._outline(positions, set(positions), [])

    def _outline(
        self, positions: Iterable[int], shared: set[int], empties: list[tuple[Path, str]]
    ) -> Outline:
        cuts, numbers = _layout.Distinct[Cut](), dict[Any, int]()
        outline = Outline([], cuts.values, empties)
        for i in positions:
            key = (self.specs[i], self._places[i]) if i in shared else None
            if key and key not in numbers:
                numbers[key] = cuts.number(self._cut(i))
            outline.parts.append(Part(self.paths[i], numbers.get(key), i in self._places))
        return outline

    def _cut(self, position: int) -> Cut:
        spec, sharding = self.specs[position], self._data_shardings[position]
        record = _layout.describe_sharding(*self._places[position], False)
        span = tuple(sorted({device.process_index for device in sharding.device_set}))
        if 0 in spec.shape:
            return Cut(spec, record, (), [], span)
        cells = collections.defaultdict(set)
        for device, index in sharding.devices_indices_map(spec.shape).items():
            box = _layout.box_of(index, spec.shape)
            cells[_layout.cell_of(box, spec.shape)].add(device.process_index)
        grid = [tuple(sorted(cells[cell])) for cell in range(len(cells))]
        return Cut(spec, record, tuple(sharding.shard_shape(spec.shape)), grid, span)


def _shards(array: Any) -> dict[Box, list[int]]:
    """An array's addressable shards are in the order of its sharding's devices."""
    boxes: dict[Box, list[int]] = {}
    indices = array.sharding.addressable_devices_indices_map(array.shape)
    for number, index in enumerate(indices.values()):
        boxes.setdefault(_layout.box_of(index, array.shape), []).append(number)
    return boxes


def foreseen_structure(treedef: Any, leaves: list[Any], processes: int) -> Structure:
    """That of the state which a trainer is likely to save, given its restore's target or result."""
    return Structure(treedef.unflatten(map(_concrete_enough, leaves)), processes, is_foreseen=True)


def _concrete_enough(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if not isinstance(leaf.dtype, np.dtype):  # A typed key. The first save plans again.
        leaf = jax.eval_shape(jax.random.key_data, leaf).update(sharding=leaf.sharding)
    if _recipes.sharding_of(leaf) is None:
        return leaf.update(sharding=_runtime.single_device_sharding(jax.local_devices()[0]))
    return leaf


def _foreseen_token(leaf: Any, token: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return token
    return jax.typeof(leaf), leaf.sharding, _is_committed(leaf)


def _is_committed(array: Any) -> bool:
    if isinstance(array, jax.ShapeDtypeStruct):
        return not _runtime.is_single_device_sharding(array.sharding)
    return bool(array.committed)


def _foreseen_spec(path: Path, leaf: Any) -> Spec:
    if isinstance(leaf, _runtime.PlainArray | jax.ShapeDtypeStruct):
        return Spec("jax", _layout.dtype_name(leaf.dtype), leaf.shape, weak=bool(leaf.weak_type))
    return _layout.spec_of(path, leaf)


def _check_names(paths: list[Path]) -> None:
    seen: dict[str, Path] = {}
    for path in paths:
        if len(name := _layout.dotted(path)) > _LONGEST_NAME:
            raise ValueError(
                f"Cannot save the leaf at {name[:80]!r}...: its path has {len(name)} characters, "
                f"over the limit of {_LONGEST_NAME}. Rename it."
            )
        if not _layout.is_unicode(name):
            raise ValueError(
                f"Cannot save the leaf at {path!r}: Orbax's format needs names in UTF-8, and this "
                "one has a surrogate. Rename it."
            )
        if (other := seen.setdefault(_layout.array_prefix(name), path)) is not path:
            raise ValueError(
                f"Cannot save the leaves at {other!r} and {path!r}: Orbax's format would call "
                f"both {name!r}. Rename one."
            )


def _empties(state: Any) -> list[tuple[Path, str]]:
    """The nodes without leaves. To Orbax, a function is one of them, as None."""

    def childless(node: Any) -> bool:
        return not jax.tree.leaves(node, is_leaf=lambda child: child is not node)

    def kind(node: Any) -> str:
        plain: dict[type, str] = {list: "List", tuple: "Tuple"}
        return "Dict" if isinstance(node, Mapping) else plain.get(type(node), "None")

    pairs, _ = jax.tree_util.tree_flatten_with_path(state, is_leaf=childless)
    return [
        (_layout.path_of(keys), kind(node))
        for keys, node in pairs
        if type(node) is not _runtime.PlainArray and (childless(node) or _layout.is_function(node))
    ]
