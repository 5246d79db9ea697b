"""Completion in real shells: a line is typed on a terminal, Tab is pressed, and we see what the line became."""

import os
import shutil
from pathlib import Path

import pexpect
import pytest

from tests.running import COMMAND, environment, run

# The command, how to load our script, and a key binding that prints the line so far.
SHELLS = {
    "bash": (
        ["bash", "--norc", "--noprofile"],
        "source <(img2shards completion bash)",
        """show() { echo "<$((6*7))|$READLINE_LINE>"; READLINE_LINE=; }; bind -x '"\\C-x\\C-o": show'""",
    ),
    "zsh": (
        ["zsh", "-f"],
        "autoload -U compinit; compinit -D -u; source <(img2shards completion zsh)",
        """show() { print "<$((6*7))|$BUFFER>"; BUFFER=; }; zle -N show; bindkey -e; bindkey '^X^O' show""",
    ),
    "fish": (
        ["fish", "--no-config", "--private", "--features", "no-query-term"],
        "img2shards completion fish | source; set fish_autosuggestion_enabled 0",
        """bind \\cx\\co 'echo "<"(math "6*7")"|"(commandline)">"; commandline ""'""",
    ),
}
CASES = {
    "resu": "resume",
    "download --image_s": "download --image_size",
    "--resize-mode cen": "--resize-mode center_crop",
    "--resize_mode=cen": "--resize_mode=center_crop",
    "url": "urls.txt",
    "estimate --config jo": "estimate --config job.toml",
    "verify --quick sha": "verify --quick shards/",
    "status --image_s": "status --image_s",
}


@pytest.mark.parametrize("name", SHELLS)
def test_a_shell_completes_commands_flags_values_and_paths(name, tmp_path):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    (work := tmp_path / "work/shards").mkdir(parents=True)
    for file in ("urls.txt", "job.toml"):
        (work.parent / file).touch()
    (program, *flags), load, bind = SHELLS[name]
    variables = {"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}", "HOME": tmp_path, "TERM": "dumb"}
    shell = pexpect.spawn(program, flags, cwd=work.parent, env=environment(variables), encoding="utf-8", timeout=120)
    with shell:
        shell.sendline(f"{load}; {bind}; printf '%s-%s\\n' is ready")
        shell.expect("is-ready")
        lines = {}
        for typed in CASES:
            shell.send(f"img2shards {typed}\t\x18\x0f")
            shell.expect(r"<42\|img2shards (.*?) ?>")
            lines[typed] = shell.match[1]
    assert lines == CASES


def test_an_unknown_shell_is_refused_with_the_known_ones():
    assert "'bash', 'zsh', 'fish'" in run("completion", "tcsh", expect=2).stderr
