"""The docs' examples work.

Each page runs from top to bottom in a new folder and a process of its own: its `python` blocks as one program, and
the `opruntime ...` lines of its `sh` blocks as commands. A block that needs a download or a file of the reader's own is
left out by a line `<!-- not tested: why -->` just above it.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?P<skip><!-- not tested\b[^\n]*-->\s*?\n)?^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```",
    re.DOTALL | re.MULTILINE,
)


def examples(page):
    """Each example's first line number, and its Python source or its command's arguments."""
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start("code")) + 1
        code = re.sub(f"(?m)^{block['indent']}", "", block["code"])
        if block["language"] == "python" and not block["skip"]:
            yield line, code
        elif block["language"] == "sh" and not block["skip"]:
            for command in re.findall(r"(?m)^opruntime (.*)", code.replace("\\\n", " ")):
                yield line, shlex.split(command, comments=True)


def run_page(page):
    from opruntime.cli import main

    names = {"__name__": "__main__"}
    for line, example in examples(page):
        if isinstance(example, str):
            exec(compile("\n" * (line - 1) + example, page, "exec"), names)
            continue
        try:
            main(example)
        except SystemExit as stop:
            assert not stop.code, f"{page}:{line}: `opruntime {shlex.join(example)}` failed"


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    shutil.copytree(ROOT / "graphs", tmp_path / "graphs")
    for net in (ROOT / "tests" / "data" / "caffe2" / "net_lenet_nchw").glob("*.pb"):
        shutil.copy(net, tmp_path)
    result = subprocess.run([sys.executable, "-P", __file__, page], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not os.path.exists(page.parent / target)] == []


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
