"""Which saved leaf each leaf of a target gets, and trees without a target. Pure functions."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from muster.checkpointing._layout._leaves import Path, dotted, label
from muster.runtime._internal import printable

_MOST_NAMED = 10
_EMPTY: dict[str, Any] = {"Dict": dict, "List": list, "Tuple": list}


class Mismatch(ValueError):
    """The target does not fit the checkpoint."""


@dataclasses.dataclass(frozen=True)
class MatchOptions:
    """The ways in which a target may differ from the checkpoint."""

    partial: bool = False
    rename: Mapping[str, str | None] | None = None
    cast: bool = False
    keep_missing: bool = False

    def __post_init__(self) -> None:
        rename = self.rename
        if rename is not None and not (
            isinstance(rename, Mapping)
            and all(isinstance(a, str) and isinstance(b, str | None) for a, b in rename.items())
        ):
            raise TypeError(
                "rename must map saved dotted paths to new ones or to None, as in "
                f"{{'encoder': 'model.encoder', 'head': None}}, but is {rename!r}."
            )

    def rule_for(self, path: Path) -> str | None:
        """The longest key of `rename` that is the path, or lies above it."""
        words = dotted(path).split(".") if self.rename else []
        prefixes = (".".join(words[:count]) for count in range(len(words), -1, -1))
        return next((prefix for prefix in prefixes if prefix in (self.rename or ())), None)

    def moved(self, path: Path) -> Path | None:
        """None if the leaf is dropped."""
        if not self.rename or (old := self.rule_for(path)) is None:
            return path
        if (new := self.rename[old]) is None:
            return None
        rests = (path[count:] for count in range(len(path) + 1) if dotted(path[:count]) == old)
        return split(new) + next(rests, split(dotted(path)[len(old) + 1 :])) or ("value",)


def split(name: str) -> Path:
    """A path for a dotted name."""
    words = name.split(".") if name else []
    return tuple(int(word) if _is_index(word) else word for word in words)


def _is_index(word: str) -> bool:
    return word.isascii() and word.isdecimal() and len(word) < 10 and str(int(word)) == word


def renamed(
    saved: Mapping[int, Path], empties: Iterable[Path], matching: MatchOptions
) -> tuple[dict[int, Path], list[str]]:
    """The new path of each leaf that is not dropped, and what is wrong with the renaming."""
    if not matching.rename:
        return dict(saved), []
    paths = {n: new for n, path in saved.items() if (new := matching.moved(path)) is not None}
    used = set(map(matching.rule_for, (*saved.values(), *empties)))
    tops = some_names(dict.fromkeys(path[:1] for path in saved.values()))
    problems = [
        f"rename has '{printable(old)}', which fits no saved leaf. The checkpoint has {tops}."
        for old in matching.rename
        if old not in used
    ]
    sources = collections.defaultdict(list)
    for number, path in paths.items():
        sources[dotted(path)].append(saved[number])
    clashes = [(name, old) for name, old in sources.items() if len(old) > 1][:_MOST_NAMED]
    problems += [f"rename gives {some_names(old)} one path, {printable(n)}." for n, old in clashes]
    return paths, problems


def unmatched(absent: Sequence[Path], unused: Sequence[Path], matching: MatchOptions) -> list[str]:
    """Complains of the target's leaves that were not saved, and of the saved ones that it lacks."""
    problems = []
    if absent and not matching.keep_missing:
        problems.append(
            f"the target has {some_names(absent)}, but not the checkpoint. "
            "Pass keep_missing=True to keep the target's own values."
        )
    if unused and not matching.partial:
        problems.append(
            f"the checkpoint has {some_names(unused)}, but not the target. "
            "Pass partial=True to restore only what the target has."
        )
    if problems and (guess := _guess_renames(absent, unused)):
        problems.append(f"If they have only moved, pass rename={printable(guess)}.")
    return problems


def _guess_renames(absent: Sequence[Path], unused: Sequence[Path]) -> dict[str, str]:
    """Pairs the leaves whose paths end alike, for as long as no other path ends so."""
    endings = collections.defaultdict(list)
    for words in (dotted(path).split(".") for path in absent):
        for start in range(len(words)):
            endings[".".join(words[start:])].append(".".join(words[:start]))
    guess: dict[str, str] = {}
    for words in (dotted(path).split(".") for path in unused):
        starts = (start for start in range(len(words)) if ".".join(words[start:]) in endings)
        if (start := next(starts, -1)) >= 0 and len(found := endings[".".join(words[start:])]) == 1:
            old, new = ".".join(words[:start]), found[0]
            if not old or not new:  # Name a node on both sides.
                old, new = (f"{side}.{words[start]}".lstrip(".") for side in (old, new))
            guess.setdefault(old, new)
    return guess if len(guess) <= _MOST_NAMED else {}


def some_names(paths: Iterable[Path]) -> str:
    paths = list(paths)
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(label, paths[:_MOST_NAMED])) + more


def plain_tree(leaves: Sequence[tuple[Path, Any]], empties: Sequence[tuple[Path, str]]) -> Any:
    """Dicts and lists that hold each value at its path, and the empty nodes where there is room."""
    taken = {path[:count] for path, _ in leaves for count in range(len(path) + 1)}
    blanks = [
        (p, _EMPTY.get(kind, lambda: None)()) for p, kind in dict(empties).items() if p not in taken
    ]
    return _nest([*leaves, *blanks])


def _nest(items: Sequence[tuple[Path, Any]]) -> Any:
    if len(items) == 1 and not items[0][0]:
        return items[0][1]
    children = collections.defaultdict(list)
    # A leaf `a` leaves no room for a dict `a`, so `a.b` beside it stays one key, and so on.
    ends = {str(path[0]) for path, _ in items if len(path) == 1}
    while more := {dotted(path) for path, _ in items if str(path[0]) in ends} - ends:
        ends |= more
    for path, value in items:
        key, rest = (dotted(path), ()) if str(path[0]) in ends else (str(path[0]), path[1:])
        children[key].append((rest, value))
    indices = list(map(str, range(len(children))))
    is_list = items and all(isinstance(path[0], int) for path, _ in items)
    if is_list and children.keys() == set(indices):
        return [_nest(children[index]) for index in indices]
    return {key: _nest(below) for key, below in children.items()}
