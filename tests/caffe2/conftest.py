import pytest

from opruntime.caffe2 import workspace


@pytest.fixture(autouse=True)
def empty_workspace():
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace()
