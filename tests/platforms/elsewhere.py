"""A pytest plugin for runs under an emulator, or with an older onnx package. It skips what cannot be tried there."""

import errno

import pytest


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run one case of each test, since emulation is slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        cases = {}
        for item in items:
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
        items[:] = [alike[len(alike) // 2] for alike in cases.values()]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            pytest.skip("a program under qemu cannot start another")
        raise
