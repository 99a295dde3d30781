import re
from pathlib import Path

import opruntime


def test_the_docs_list_exactly_the_public_names():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", page.partition("## Builder")[0])[1:]
    listed = {name for cell in first_cells for name in re.findall(r"`(\w+)[`(]", cell)}
    assert listed == set(dir(opruntime))
    assert all(getattr(opruntime, name) is not None for name in listed)
