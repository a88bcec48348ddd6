"""Writes docs/reference.md from the docstrings and the command line: `make reference`."""

import ast
import dataclasses
import enum
import importlib
import inspect
import pathlib
import pkgutil
import re
import textwrap

import typer

from muster.cli import _main

TOOLS = pathlib.Path(__file__).parent
PAGE = TOOLS.parent / "docs" / "reference.md"
PACKAGES = ("training", "checkpointing", "barrier", "testing", "runtime")
INTRODUCTION = """\
<!-- `make reference` writes this page from docstrings, help texts and tools/variables.md. -->
# Reference

This page lists every public function, option, flag and environment variable, with its default.
A process is a `jax.process_index()`, and a timeout is in seconds."""


def table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def definition(thing):
    """The source's own spelling of types and defaults is the same on every Python."""
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def split_docstring(thing):
    """The prose of a docstring, and the text of each section, such as `Args`, by its title."""
    pattern = r"^(Args|Attributes|Returns|Raises):\n"
    prose, *rest = re.split(pattern, inspect.cleandoc(thing.__doc__ or ""), flags=re.MULTILINE)
    return prose.strip(), dict(zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True))


def entries(section):
    pairs = re.findall(r"^(\S+): (.*(?:\n +.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in pairs}


def signature(name, function):
    node = definition(function)
    node.args.args = [argument for argument in node.args.args if argument.arg != "self"]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    line = f"{name}({ast.unparse(node.args)})"
    return "```python\n" + textwrap.fill(line, 96, subsequent_indent="    ") + "\n```"


def parameters(function):
    """Each parameter's type and default."""
    arguments = definition(function).args
    types = {a.arg: a.annotation for a in ast.walk(arguments) if isinstance(a, ast.arg)}
    last = arguments.args[len(arguments.args) - len(arguments.defaults) :]
    pairs = zip(
        last + arguments.kwonlyargs, arguments.defaults + arguments.kw_defaults, strict=True
    )
    defaults = {argument.arg: default for argument, default in pairs}
    return {name: (kind, defaults.get(name)) for name, kind in types.items()}


def fields(cls):
    """Each public field's type and default."""
    bases = filter(dataclasses.is_dataclass, reversed(cls.__mro__))
    nodes = [n for base in bases for n in definition(base).body if isinstance(n, ast.AnnAssign)]
    return {n.target.id: (n.annotation, n.value) for n in nodes if n.target.id[0] != "_"}


def code(node):
    """A bar would end the table's cell, so a union is spelled with "or"."""
    return f"`{ast.unparse(node).replace(' | ', ' or ')}`" if node else ""


def settings(title, declared, meanings):
    rows = []
    for name, meaning in meanings.items():
        kind, default = declared[name.lstrip("*")]
        required = "" if name[0] == "*" else "required"
        rows.append([f"`{name}`", code(kind), code(default) or required, meaning])
    return table([title, "type", "default", "meaning"], rows)


def docstring(thing, function):
    prose, sections = split_docstring(thing)
    yield prose
    if "Args" in sections:
        yield settings("argument", parameters(function), entries(sections["Args"]))
    attributes = entries(sections.get("Attributes", ""))
    if dataclasses.is_dataclass(thing) and all(f.kw_only for f in dataclasses.fields(thing)):
        declared = fields(thing)  # Users construct these, so list even an undescribed field.
        yield settings("option", declared, dict.fromkeys(declared, "") | attributes)
    elif attributes:
        yield table(["attribute", "meaning"], [[f"`{n}`", text] for n, text in attributes.items()])
    if "Returns" in sections:
        yield f"**Returns:** {' '.join(sections['Returns'].split())}"
    for error, reason in entries(sections.get("Raises", "")).items():
        yield f"**Raises `{error}`:** {reason}"


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("muster.")


def describe_class(name, cls):
    has_constructor = not dataclasses.is_dataclass(cls) and not issubclass(cls, Exception)
    if has_constructor:
        yield signature(name, cls.__init__)
    if issubclass(cls, Exception):
        yield f"A subclass of {' and '.join(f'`{base.__name__}`' for base in cls.__bases__)}."
    yield from docstring(cls, cls.__init__)
    bases = filter(is_ours, reversed(cls.__mro__))
    members = {n: member for base in bases for n, member in vars(base).items() if n[0] != "_"}
    for member_name, member in members.items():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            yield f"#### {name}.{member_name}"
            if function is member:
                yield signature(member_name, function)
            yield from docstring(function, function)


def describe_module(module):
    yield split_docstring(module)[0]
    prefix = module.__name__.rpartition(".")[2]
    exports = {name: getattr(module, name) for name in module.__all__}
    # Functions and classes in one alphabet.
    for name in sorted(filter(lambda name: is_ours(exports[name]), exports), key=str.lower):
        thing, title = exports[name], f"{prefix}.{name}"
        yield f"### {title}"
        if inspect.isclass(thing):
            yield from describe_class(title, thing)
        else:
            yield signature(title, thing)
            yield from docstring(thing, thing)
    if borrowed := [f"`{name}`" for name, thing in exports.items() if not is_ours(thing)]:
        yield f"The module also exports Orbax's own {', '.join(borrowed)}."


def modules():
    packages = [importlib.import_module(f"muster.{name}") for name in PACKAGES]
    inner = [m.name for p in packages for m in pkgutil.iter_modules(p.__path__, f"{p.__name__}.")]
    return packages + [importlib.import_module(name) for name in inner if "._" not in name]


def flag(parameter):
    """The row of one argument or flag of a command."""
    meaning, _, stated = parameter.help.partition("  [default: ")
    default = "" if parameter.default is None else f"`{parameter.default}`"
    default = "required" if parameter.required else f"`{stated[:-1]}`" if stated else default
    if parameter.param_type_name == "argument":
        return [
            f"`{getattr(parameter, 'metavar', None) or parameter.name.upper()}`",
            default,
            meaning,
        ]
    names = ", ".join(f"`{name}`" for name in parameter.opts)
    if parameter.is_flag:
        return [names, "off", meaning]
    if isinstance(parameter.default, enum.Enum):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in type(parameter.default))}."
    return [names, default, meaning]


def describe_commands():
    group = typer.main.get_command(_main.app)
    yield f"{group.help} `muster --version` prints the version, and every command takes `--help`."
    for name, command in group.commands.items():
        yield f"### muster {name}"
        yield inspect.cleandoc(command.help)
        rows = [[cell.replace("|", " or ") for cell in flag(p)] for p in command.params]
        yield table(["argument or flag", "default", "meaning"], rows)


def page():
    parts = {module.__name__: describe_module(module) for module in modules()}
    parts["The command"] = describe_commands()
    parts["Environment variables"] = [(TOOLS / "variables.md").read_text().strip()]
    anchors = {title: title.lower().replace(".", "").replace(" ", "-") for title in parts}
    blocks = [INTRODUCTION, "\n".join(f"- [{title}](#{anchors[title]})" for title in parts)]
    for title, part in parts.items():
        blocks += [f"## {title}", *part]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
