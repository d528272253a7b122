"""Reads the code examples of the manual's pages."""

import re
from pathlib import Path

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# An example that begins with this comment is a file, which the page's other examples can use.
FILE_NAME = re.compile(r"(?:#|--) ([\w/]+\.(?:py|yaml|lua))\n")


def examples(page, language):
    """Return the text of each of a page's examples in this language."""
    blocks = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for marked_as, code in blocks if marked_as == language]


def write_files(page, folder=Path()):
    """Write the examples that are files into a folder."""
    for code in [*examples(page, "python"), *examples(page, "yaml"), *examples(page, "lua")]:
        if named := FILE_NAME.match(code):
            (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / named[1]).write_text(code, encoding="utf-8")
