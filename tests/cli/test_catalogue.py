import subprocess
import sys
from pathlib import Path

SCHEMAS = Path(__file__).parents[2] / "schemas"


def test_the_catalogue_matches_the_registry(tmp_path):
    # In a process of its own, since other tests register operators.
    subprocess.run([sys.executable, "-m", "opruntime.tools.catalogue", tmp_path], check=True)
    stale = [
        name
        for name in ("operators.json", "operators.md")
        if (tmp_path / name).read_text("utf-8") != (SCHEMAS / name).read_text("utf-8")
    ]
    assert not stale, "run `make catalogue`"
