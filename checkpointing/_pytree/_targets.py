"""Matches a target to the saved leaves, and builds the restored state from filled buffers."""

import collections
import itertools
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from muster.checkpointing import _layout
from muster.checkpointing._base import Restored
from muster.checkpointing._layout import (
    Box,
    Bytes,
    MatchOptions,
    Mismatch,
    Path,
    SavedLeaf,
    TargetShard,
)
from muster.checkpointing._pytree import _pinned, _recipes
from muster.checkpointing._pytree._recipes import Misfit, Recipe
from muster.runtime import _internal as _runtime
from muster.runtime._internal import printable

_MOST_PROBLEMS = 50
_RANDOM_STATES = (int, tuple, float), (int, tuple, type(None))
_WAVE_BYTES = 256 << 20  # One wave is read while the last is on its way to the devices.
_MOST_PINNED = 1 << 30  # A wave has at least one leaf, however large.


class Contents(Protocol):
    """One checkpoint, in any format, as this process is to get it."""

    step: int
    leaves: dict[int, SavedLeaf]
    empties: list[tuple[Path, str]]
    metadata: Any
    metrics: str | None
    process_states: list[Any] | None  # None if the format has none.

    def fill(self, targets: Sequence[TargetShard]) -> Mapping[str, int]:
        """Returns the bytes read, by tier."""


class Target:
    """What the user asks for. It serves for several attempts, even once its arrays are donated."""

    def __init__(self, tree: Any, matching: MatchOptions, donate: bool = False) -> None:
        self.tree, self.matching, self.donate = tree, matching, donate
        self.treedef: Any
        pairs, self.treedef = jax.tree_util.tree_flatten_with_path(tree, is_leaf=_is_random_state)
        # The last item of `random.getstate()` is None or a float, by what has been drawn. The
        # target has a leaf there in either case, and this keeps what it had.
        self.spares = {
            (*_layout.path_of(k)[: len(k)], 2): x[2] for k, x in pairs if type(x) is tuple
        }
        if self.spares:
            leaves = [(*x[:2], 0.0) if type(x) is tuple else x for _, x in pairs]
            pairs, self.treedef = jax.tree_util.tree_flatten_with_path(
                self.treedef.unflatten(leaves)
            )
        self.leaves = [(_layout.path_of(k), leaf, _recipes.layout_of(leaf)) for k, leaf in pairs]


def _is_random_state(node: Any) -> bool:
    """Whether it has the form of `random.getstate()`."""
    if type(node) is not tuple or tuple(map(type, node)) not in _RANDOM_STATES:
        return False
    return bool(node[0] == random.Random.VERSION and len(node[1]) == 625)


class _TargetLeaf(NamedTuple):
    """A leaf of the result. Without a saved leaf, it is the target's own."""

    path: Path
    own: Any
    saved: int = -1
    recipe: Recipe | None = None


class Assembly:
    """Raises `Mismatch`, with all the differences at once, before any array is read.

    With `in_stages`, the target may lack the leaves that only some processes saved. They are listed
    in `left_out`, for the caller to check that another process takes them.
    """

    def __init__(self, contents: Contents, target: Target, in_stages: bool = False) -> None:
        self._contents, self._donate = contents, target.donate
        saved, matching = contents.leaves, target.matching
        self.left_out: list[Path] = []
        self._kept: list[str] = []
        self._misfits: dict[Any, tuple[Misfit, list[tuple[Path, Path]]]] = {}
        self._leaves: list[_TargetLeaf] = []
        self._join: Callable[[list[Any]], Any]
        paths, problems = _layout.renamed(
            {n: leaf.path for n, leaf in saved.items()}, dict(contents.empties), matching
        )
        if target.tree is None and not matching.partial:
            self._take_all(paths, matching)
        else:
            problems += self._match(paths, target, in_stages)
        self._raise_any(problems)

    def _take_all(self, paths: dict[int, Path], matching: MatchOptions) -> None:
        saved = self._contents.leaves
        for number, path in paths.items():
            try:
                self._leaves.append(
                    _TargetLeaf(path, None, number, _recipes.plain_recipe(saved[number]))
                )
            except Misfit as misfit:
                self._note(misfit, path, number)
        moved = [(matching.moved(path), kind) for path, kind in self._contents.empties]
        empties = [(path, kind) for path, kind in moved if path is not None]
        if not saved and [path for path, _ in empties] == [("value",)]:
            empties = [((), empties[0][1])]  # The state itself is the empty node.
        self._join = lambda values: _layout.plain_tree(
            list(zip(paths.values(), values, strict=True)), empties
        )

    def _match(self, paths: dict[int, Path], target: Target, in_stages: bool) -> list[str]:
        self._join, saved, matching = (
            target.treedef.unflatten,
            self._contents.leaves,
            target.matching,
        )
        numbers = {_layout.dotted(path): number for number, path in paths.items()}
        recipes: dict[Any, Recipe] = {}  # Most leaves share a recipe with others.
        blanks = (matching.moved(p) for p, kind in self._contents.empties if kind == "None")
        nones = {_layout.dotted(path) for path in blanks if path} if target.spares else set()
        absent = []
        for path, leaf, layout in target.leaves:
            if (number := numbers.pop(_layout.dotted(path), None)) is None:
                is_none = path in target.spares and _layout.dotted(path) in nones
                absent += [] if is_none or _layout.is_function(leaf) else [path]
                self._leaves.append(
                    _TargetLeaf(path, None if is_none else target.spares.get(path, leaf))
                )
                continue
            try:
                if (key := _recipes.likeness(saved[number], leaf, layout)) not in recipes:
                    recipes[key] = _recipes.recipe_for(saved[number], leaf, layout, matching.cast)
                self._leaves.append(_TargetLeaf(path, leaf, number, recipes[key]))
            except Misfit as misfit:
                self._note(misfit, path, number)
        self._kept = list(map(_layout.dotted, absent))
        optional = {number for number in numbers.values() if in_stages and saved[number].staged}
        self.left_out = [paths[number] for number in sorted(optional)]
        unused = [paths[number] for number in numbers.values() if number not in optional]
        if absent and matching.keep_missing and len(numbers) == len(paths) and not optional:
            strict = _layout.unmatched(absent, unused, MatchOptions(keep_missing=True))
            return [
                "no leaf of the target is in the checkpoint, so nothing would be read.",
                *strict[1:],
            ]
        return _layout.unmatched(absent, unused, matching)

    def _note(self, misfit: Misfit, path: Path, number: int) -> None:
        _, alike = self._misfits.setdefault(misfit.kind, (misfit, []))
        alike.append((path, self._contents.leaves[number].path))

    def _raise_any(self, problems: list[str]) -> None:
        lines = []
        for misfit, ((path, saved), *others) in self._misfits.values():
            alike = f" Likewise {_layout.some_names(p for p, _ in others)}." if others else ""
            remedy = printable(misfit.remedy.format(_layout.dotted(saved)))
            lines.append(f"{_layout.label(path)} {printable(misfit.text)}.{alike} {remedy}")
        if len(lines) > _MOST_PROBLEMS:
            lines[_MOST_PROBLEMS:] = [f"{len(lines) - _MOST_PROBLEMS} more kinds of leaf differ."]
        if lines + problems:
            raise Mismatch("\n  ".join(lines + problems))

    @jax.transfer_guard("allow")
    def read(self, process: tuple[int, int]) -> Restored:
        """`process` is this one's index, and their number."""
        contents, taken = self._contents, collections.Counter[str]()
        kept = {id(_array_of(leaf.own)) for leaf in self._leaves if not leaf.recipe}
        values: list[Any] = []
        try:
            settled = 0
            waves = list(self._waves())
            for wave, pinned in zip(waves, itertools.cycle(_pinned_buffers(waves))):
                buffers = self._fill(wave, pinned, taken)
                jax.block_until_ready(values[settled:])  # That frees the last wave's buffers.
                settled = len(values)
                for leaf in wave:
                    old = _array_of(leaf.own) if self._donate else None
                    if old is not None and id(old) not in kept and not old.is_deleted():
                        old.delete()
                    values.append(self._build(leaf, buffers.popleft()))
            arrays = ((leaf.path, _array_of(leaf.own)) for leaf in self._leaves if not leaf.recipe)
            gone = [path for path, array in arrays if array is not None and array.is_deleted()]
            problem = f"{_layout.some_names(gone)} cannot be kept: it has been donated."
            self._raise_any([problem] if gone else [])
        except BaseException:
            values.clear()  # The traceback would hold them through the attempt at an older step.
            raise
        states = contents.process_states
        return Restored(
            contents.step,
            self._join(values),
            contents.metadata,
            dict.fromkeys(range(process[1])) if states is None else dict(enumerate(states)),
            {tier: taken.get(tier, 0) for tier in ("local", "peer", "persistent")},
            process,
            json.loads(contents.metrics or "null"),
            self._kept,
        )

    def _waves(self) -> Iterator[list[_TargetLeaf]]:
        wave: list[_TargetLeaf] = []
        total = 0
        for leaf in self._leaves:
            size = sum(leaf.recipe.sizes.values()) if leaf.recipe else 0
            if total and total + size > _WAVE_BYTES:
                yield wave
                wave, total = [], 0
            wave.append(leaf)
            total += size
        yield wave

    def _fill(
        self, wave: list[_TargetLeaf], pinned: Bytes, taken: collections.Counter[str]
    ) -> collections.deque[dict[Box, Any]]:
        """For each leaf, the values of its boxes."""
        arena, shards, buffers = _layout.Arena(), [], collections.deque[dict[Box, Any]]()
        for leaf in wave:
            buffers.append({})
            for box, size in leaf.recipe.sizes.items() if leaf.recipe else ():
                dtype = self._contents.leaves[leaf.saved].spec.dtype
                if leaf.recipe and leaf.recipe.staging and _layout.pad(size) <= len(pinned):
                    memory, pinned = pinned[: _layout.pad(size)], pinned[_layout.pad(size) :]
                else:
                    memory = arena.allocate(size)
                shard = TargetShard(leaf.saved, box, dtype, memory)
                buffers[-1][box] = shard.array
                shards += [shard] if size else []
        taken.update(self._contents.fill(shards))
        return buffers

    def _build(self, leaf: _TargetLeaf, arrays: dict[Box, Any]) -> Any:
        if not leaf.recipe:
            return leaf.own
        try:
            return leaf.recipe.build(self._contents.leaves[leaf.saved], arrays)
        except Misfit as misfit:
            return self._note(misfit, leaf.path, leaf.saved)


def _pinned_buffers(waves: list[list[_TargetLeaf]]) -> list[Bytes]:
    """The waves use them in turn. Fresh memory is slow, and a GPU copies fastest from pinned."""
    staged = [[x.recipe for x in wave if x.recipe and x.recipe.staging] for wave in waves]
    sizes = [sum(_layout.pad(n) for r in recipes for n in r.sizes.values()) for recipes in staged]
    if not (size := min(max(sizes), _MOST_PINNED)):
        return [_layout.allocate(0)]
    place = next(recipe.staging for recipes in staged for recipe in recipes)
    return [_pinned.allocate(size, place) for _ in waves[:2]]


def _array_of(leaf: Any) -> Any:
    if type(leaf) is _runtime.PlainArray or isinstance(leaf, jax.Array):
        return leaf
    return _runtime.array_in(leaf) if isinstance(leaf, jax.Ref) else None


def spans_of(target: Any) -> set[tuple[int, ...]]:
    """For the target's arrays that reach beyond this process, the processes that each lies on."""
    shardings: set[Any] = {_recipes.sharding_of(leaf) for leaf in jax.tree.leaves(target)}
    spanning = (s for s in shardings if s is not None and not s.is_fully_addressable)
    return {tuple(sorted({device.process_index for device in s.device_set})) for s in spanning}
