"""Reads the tables and the commands of the docs."""

import json
import re
import shlex
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def read_page(name):
    return (REPOSITORY / "docs" / name).read_text()


def table_under(heading, page):
    """The cells of the first table after a heading, without its header."""
    table = re.search(rf"^#+ {re.escape(heading)}\n.*?((?:^\|[^\n]*\n)+)", page, re.MULTILINE | re.DOTALL)[1]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def commands(program, page):
    """The arguments of each shell block that runs `program`."""
    blocks = [code.replace("\\\n", "") for language, code in CODE_BLOCK.findall(page) if language == "sh"]
    return [shlex.split(block.partition(program)[2]) for block in blocks if f"{program} " in block]


def curl_requests(page):
    """The route and the body of each curl command."""
    return [
        (url.removeprefix("localhost:8000"), json.loads(options[options.index("-d") + 1]))
        for url, *options in commands("curl", page)
    ]
