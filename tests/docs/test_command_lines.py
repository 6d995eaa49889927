"""Every `ckptfs ...` of the manual is one that the command takes, whether or not a test can run it."""

import re
from contextlib import suppress

import click
import pytest

from ckptfs.cli.main import ckptfs
from tests.docs.pages import MANUAL, PAGES, blocks, inline

COMMAND = re.compile(r"""(?<![\w.-])ckptfs(?:\)")? ([a-z-][^|;&>)#\n]*)""")
YAML_LIST = re.compile(r"\[(ckptfs, [^\]]*)\]")
TRAP = re.compile(r"""\btrap (['"])(.*)\1 \w+""")
WORD = re.compile(r"""'[^']*'|"[^"]*"|[^\s'"\[\]]+""")


def command_lines(text):
    text = YAML_LIST.sub(lambda match: match[1].replace(",", "") + ";", re.sub(r"(?m)(^| )# .*", "", text))
    text = TRAP.sub(r"\2", text)
    return [[word.strip("'\"") for word in WORD.findall(line)] for line in COMMAND.findall(text)]


def commands_in_blocks(page):
    return [words for block in blocks(page) if block.language != "python" for words in command_lines(block.text)]


def commands_in_sentences(page):
    quoted = [code.content for code in inline(page, "code_inline") if code.content.startswith("ckptfs ")]
    return [words for text in quoted for words in command_lines(text)]


def parse(words):
    with suppress(click.exceptions.Exit):  # --help and --version
        context = ckptfs.make_context("ckptfs", list(words))
        name, command, arguments = ckptfs.resolve_command(context, list(words))
        command.make_context(name, arguments, parent=context)


def test_commands_are_found_wherever_a_shell_or_a_pod_would_run_them():
    text = """
        x=$(ckptfs latest "$work/mnt" bert) || [ $? = 3 ]  # ckptfs exits
        sudo "$(which ckptfs)" install-units [--user] > log
        command: [ckptfs, gc, "s3://b/p"], other: 1
    """
    assert command_lines(text) == [["latest", "$work/mnt", "bert"], ["install-units", "--user"], ["gc", "s3://b/p"]]


@pytest.mark.parametrize("line", ["trap 'ckptfs unmount mnt' EXIT", 'trap "ckptfs unmount mnt" EXIT'])
def test_a_trap_gives_its_command_without_the_signal(line):
    assert command_lines(line) == [["unmount", "mnt"]]


@pytest.mark.parametrize("extract", [commands_in_blocks, commands_in_sentences])
def test_commands_are_found_in_the_manual(extract):
    assert any(map(extract, MANUAL))


@pytest.mark.parametrize("language", ["sh", "bash", "console", "yaml"])
def test_commands_are_found_in_each_kind_of_block(language):
    assert any(command_lines(block.text) for page in MANUAL for block in blocks(page) if block.language == language)


@pytest.mark.parametrize("line", ["list mnt", "ls mnt --jsno", "convert a.pt", "gc store --grace soon"])
def test_a_wrong_line_is_noticed(line):
    with pytest.raises(click.UsageError):
        parse(line.split())


@pytest.mark.parametrize("page", PAGES)
def test_each_line_of_a_block_parses(page):
    for words in commands_in_blocks(page):
        parse(words)


@pytest.mark.parametrize("page", PAGES)
def test_each_command_in_a_sentence_parses_as_far_as_it_goes(page):
    for words in commands_in_sentences(page):
        with suppress(click.BadParameter, click.BadOptionUsage):  # an argument or a value is left out
            parse(words)
