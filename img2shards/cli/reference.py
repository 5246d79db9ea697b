"""Write the manual's reference from what the code declares: python -m img2shards.cli.reference docs

Each page starts with text that is written by hand. What follows its mark is replaced.
"""

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import click

import img2shards
from img2shards.cli.flags import Flag, default_text
from img2shards.cli.main import COMMANDS, load_command
from img2shards.reasons import REASONS

MARK = "<!-- make docs writes the rest of this page from the code. -->\n"


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "".join(
        f"| {' | '.join(' '.join(cell.split()).replace('|', '&#124;') for cell in line)} |\n" for line in lines
    )


def _option(flag: Flag) -> tuple[str, ...]:
    declared = flag.declared
    value = ", ".join(f"`{name}`" for name in declared.kind.metavar.split("|"))
    default = default_text(declared)
    return f"`--{flag.name}`", value, default and f"`{default}`", declared.help + " **Fixed.**" * declared.shapes


def _options() -> Iterator[str]:
    described: set[int] = set()
    for name in COMMANDS:
        command = load_command(name)
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        yield f"## {name}\n\n    img2shards {name} {usage}\n\n{command.help}\n"
        sections: dict[str, list[tuple[str, ...]]] = {}
        shared = []
        for flag in command.flags:
            if id(flag.declared) in described:
                shared.append(f"`--{flag.name}`")
            else:
                described.add(id(flag.declared))
                sections.setdefault(flag.section, []).append(_option(flag))
        for title, rows in sections.items():
            yield f"### {title}\n\n{_table(('Flag', 'Value', 'Default', 'Meaning'), rows)}"
        if shared:
            yield f"As above: {', '.join(shared)}.\n"


def _reasons() -> Iterator[str]:
    rows = ((f"`{name}`", "yes" * each.transient, each.meaning, each.remedy) for name, each in REASONS.items())
    yield _table(("Reason", "Transient", "Meaning", "Remedy"), rows)


def _fields(kind: type) -> Iterator[tuple[str, ...]]:
    """A class's public fields and properties, each with its type and its docstring."""
    [definition] = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    for node, following in pairwise([*definition.body, None]):
        match node, following:
            case ast.AnnAssign(ast.Name(name), annotation), ast.Expr(ast.Constant(str(text))):
                yield f"`{name}`", f"`{ast.unparse(annotation)}`", text
            case ast.AnnAssign(ast.Name(name), annotation), _:
                yield f"`{name}`", f"`{ast.unparse(annotation)}`", ""
            case ast.FunctionDef(name, returns=ast.expr() as annotation, decorator_list=[ast.Name("property")]), _:
                yield f"`{name}`", f"`{ast.unparse(annotation)}`", inspect.getdoc(getattr(kind, name)) or ""


def _python() -> Iterator[str]:
    public = {name: getattr(img2shards, name) for name in img2shards.__all__}
    yield "## Functions\n"
    for name, function in public.items():
        if inspect.isfunction(function):
            signature = inspect.signature(inspect.unwrap(function))
            arguments = ", ".join(str(each.replace(annotation=each.empty)) for each in signature.parameters.values())
            result = getattr(signature.return_annotation, "__name__", signature.return_annotation)
            yield f"### {name}\n\n    {name}({arguments}) -> {result}\n\n{inspect.getdoc(function)}\n"
    yield "## Results and exceptions\n"
    for name, kind in public.items():
        if inspect.isclass(kind):
            yield f"### {name}\n\n{inspect.getdoc(kind)}\n"
            if fields := [field for field in _fields(kind) if not field[0].startswith("`_")]:
                yield _table(("Field", "Type", "Meaning"), fields)


PAGES = {"options.md": _options, "reasons.md": _reasons, "python.md": _python}


def generated(page: Path) -> str:
    """The page's text as it should be."""
    return "\n".join([page.read_text().partition(MARK)[0] + MARK, *PAGES[page.name]()])


if __name__ == "__main__":
    for page in (Path(sys.argv[1], name) for name in PAGES):
        page.write_text(generated(page))
