"""The programs in graphs/ that check their own results."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(("name", "printed"), [("pinn", "is 0.00"), ("fit_with_scipy", "frequency   3.00")])
def test_program(name, printed, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "graphs" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
