"""Finds the messages in the source. Each variable part of one becomes an ellipsis."""

import ast
import functools
import re

from tests.helpers import ROOT

PACKAGES = ("runtime", "barrier", "checkpointing", "training", "launcher", "testing", "cli")
# Calls that report a fault, and variables that hold a message on its way to one.
_REPORTERS = re.compile(r".*(Error|Timeout|Damage|Unreachable)|warning|error|exception|_?warn")
_NEWS = {"say", "_say", "give_up"}
_VARIABLES = {"message", "text", "problem", "cause"}


@functools.cache
def trees():
    paths = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in paths}


def wording(node):
    match node:
        case ast.Constant(str(text)):
            text = re.sub(r"%[sdr]", "…", text)
        case ast.JoinedStr(parts):
            text = "".join(map(wording, parts))
        case ast.BinOp(left, ast.Add(), right):
            text = wording(left) + wording(right)
        case _:
            return "…"
    return re.sub(r"…+", "…", re.sub(r"\s+", " ", text)).replace("`", "")


def _reported(path, node):
    """The expression that this node raises, logs or keeps as a message, if there is one."""
    match node:
        case ast.Raise(ast.Call(args=[first, *_])):
            return first
        case ast.Call(ast.Attribute(ast.Name("logging"), name), [_, message, *_]) if "log" in name:
            return message  # It follows the level.
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [first, *_]):
            # In `launcher` and `runtime`, `say` reports what has happened to a job. In `cli` it
            # prints results.
            is_news = path.parts[0] in ("launcher", "runtime") and name in _NEWS
            return first if is_news or _REPORTERS.fullmatch(name) else None
        case ast.Assign([ast.Name(name)], value) if (
            name in _VARIABLES and path.name != "_figure.py"
        ):
            return value
    return None


def reported():
    """Each error and warning that has words of its own, with its place."""
    found = {}
    for path, tree in trees().items():
        for node in ast.walk(tree):
            text = wording(_reported(path, node))
            if text != "…" and len(re.findall(r"[A-Za-z]{2,}", text)) > 1:
                found[text] = f"{path}:{node.lineno}"
    return found


def texts():
    """Every string in the source, since a message may be put together from several."""
    nodes = (node for tree in trees().values() for node in ast.walk(tree))
    return {wording(n) for n in nodes if isinstance(n, ast.Constant | ast.JoinedStr | ast.BinOp)}
