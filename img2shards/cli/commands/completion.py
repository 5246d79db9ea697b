"""img2shards completion"""

import click

from img2shards.cli.completion import SHELLS, script
from img2shards.cli.flags import command
from img2shards.display.terminal import out

EXAMPLES = (
    "echo 'source <(img2shards completion bash)' >> ~/.bashrc",
    "echo 'source <(img2shards completion zsh)' >> ~/.zshrc",
    "img2shards completion fish > ~/.config/fish/completions/img2shards.fish",
)


@command(
    "completion", [click.Argument(["shell"], type=click.Choice(SHELLS), metavar="|".join(SHELLS))], examples=EXAMPLES
)
def completion(shell: str) -> int:
    """Print the script that completes commands and flags in a shell."""
    out.write(script(shell))
    return 0
