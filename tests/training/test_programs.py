"""The programs in graphs/ that need no download."""

import runpy
from pathlib import Path

import pytest

GRAPHS = Path(__file__).parents[2] / "graphs"


def test_demo(capsys):
    runpy.run_path(str(GRAPHS / "demo.py"), run_name="__main__")
    assert "agree with finite differences" in capsys.readouterr().out


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_digits_pass_97_percent(order):
    assert runpy.run_path(str(GRAPHS / "digits.py"))["train"](order) > 0.97
