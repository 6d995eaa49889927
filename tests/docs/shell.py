"""Runs a page's shell blocks one after another, as a reader would in one terminal."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from ckptfs import control
from ckptfs.cli.main import ckptfs
from ckptfs.mount import mountpoint

_NEEDS_NO_SHELL = re.compile(r"ckptfs (?!mount|unmount|sync)[^$|&;<>\n]*")


@dataclass(frozen=True)
class Shell:
    home: Path
    replacements: dict  # what the pages say, and what stands for it here

    def run(self, block):
        """Every command must succeed. Returns what each of a console block printed, beside what the page shows."""
        if block.language != "console":
            lines = block.text.splitlines()
            assert any(line.partition("#")[0].strip() for line in lines), f"{block} has no command"
            for script in lines if all(map(_NEEDS_NO_SHELL.fullmatch, lines)) else [block.text]:
                self(script)
            return []
        exchanges = [part.partition("\n") for part in re.split(r"(?m)^\$ ", block.text)[1:]]
        assert exchanges, f"{block} has no command"
        return [(self(command), shown) for command, _, shown in exchanges]

    def __call__(self, script):
        for words, replacement in self.replacements.items():
            script = script.replace(words, replacement)
        if _NEEDS_NO_SHELL.fullmatch(script):  # spares the start of a process
            result = CliRunner().invoke(ckptfs, shlex.split(script, comments=True)[1:], catch_exceptions=False)
            assert result.exit_code == 0, f"{script}\n{result.output}"
            return result.stdout
        return self._bash(script)

    def _bash(self, script):
        exports = self.home / "exports"
        exports.touch()
        process = subprocess.Popen(
            ["bash", "-ec", f'source "$0"\n{script}\nexport -p > "$0"', exports],
            env={**os.environ, "TMPDIR": str(self.home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            output, errors = process.communicate(timeout=150)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
        assert process.returncode == 0, f"{script}\n{errors}"
        return output

    def unmount_all(self):
        for mounted in control.mounts():
            if Path(mounted.path).is_relative_to(self.home):
                mountpoint.unmount(mounted.path, force=True)
