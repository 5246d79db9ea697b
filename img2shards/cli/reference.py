"""Write docs/options.md from the declarations: python -m img2shards.cli.reference"""

import click

from img2shards.cli.flags import Flag
from img2shards.cli.help import default_text
from img2shards.cli.main import COMMANDS, load_command

_OPENING = """# Options

`make docs` generates this page from the option declarations.

- A flag takes `_` or `-`, and `--flag value` or `--flag=value`.
- A boolean is `--flag`, `--flag True` or `--flag=False`. A list is `'["a","b"]'`, `[a,b]`, `a,b` or `'[]'`.
  `None` is no value.
- Of a repeated flag the last counts, except that `--header` adds up, and a second input file or list of columns
  or reasons is refused.
- Every flag can come from a variable, such as `IMG2SHARDS_IMAGE_SIZE`, or from a
  [`--config` file](jobs.md#options-in-a-file). The flag wins, and then the variable. For `reshard`, the variables
  of `--where`, the column flags and the image flags begin with `IMG2SHARDS_RESHARD_`, and those options are not taken
  from a file that also has options which only a download takes.
- The options of `download` are also the keywords of `img2shards.download()`, which reads no variables.
- A **fixed** option shapes the output: a folder refuses a run that changes it.
"""


def _row(flag: Flag) -> str:
    declared = flag.declared
    value = ", ".join(f"`{name}`" for name in declared.kind.metavar.split("|"))
    default = default_text(declared)
    text = declared.help.replace("|", "\\|") + " **Fixed.**" * declared.shapes
    return f"| `--{flag.name}` | {value} | {default and f'`{default}`'} | {text} |"


def reference() -> str:
    lines = [_OPENING]
    described: set[int] = set()
    for name in COMMANDS:
        command = load_command(name)
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        lines += [f"## {name}\n", f"    img2shards {name} {usage}\n", f"{command.help}\n"]
        sections: dict[str, list[str]] = {}
        shared = []
        for flag in (each for each in command.params if isinstance(each, Flag)):
            if id(flag.declared) in described:
                shared.append(f"`--{flag.name}`")
            else:
                described.add(id(flag.declared))
                sections.setdefault(flag.section, []).append(_row(flag))
        for title, rows in sections.items():
            lines += [f"### {title}\n", "| Flag | Value | Default | Meaning |", "|---|---|---|---|", *rows, ""]
        if shared:
            lines.append(f"As above: {', '.join(shared)}.\n")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
