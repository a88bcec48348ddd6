"""One file of the adapters touches private Orbax, and one the insides of Muster's manager."""

import ast

from tests.helpers import ROOT

SOURCE = ROOT / "checkpointing"


def foreign_private_names(path):
    """The private attributes that a file uses and does not define, and its private imports."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    names = {
        node.attr
        for node in attributes
        if node.attr not in own or ast.unparse(node.value) not in ("self", "super()")
    }
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("orbax"):
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_only_two_files_use_private_names_of_others():
    paths = [*SOURCE.glob("_adapters/*.py"), *SOURCE.glob("orbax_*.py")]
    found = {path.name: names for path in paths if (names := foreign_private_names(path))}
    assert found.keys() == {"_orbax.py", "_front.py"}, found
