"""A pytest plugin for runs under an emulator, or with an older onnx package. It skips what cannot be tried there."""

import errno
import re

import onnx
import pytest

from opruntime.ir import onnx_defs

_NEED_NEW_RELEASES = {
    "test_nothing_heavy_is_imported",  # an old typer imports rich
    "test_every_operator_has_a_checked_gradient_or_a_reason",
    "test_the_catalogue_matches_the_registry",
    "test_the_index_matches_the_registry",
    "test_the_stub_matches_the_registry",
}
_LATE_OPERATORS = (
    "BitCast|CausalConvWithState|DequantizePacked|FlexAttention|GeGLU|GroupedMatMul|LinearAttention|LogCumSumExp|Pack|"
    "SwiGLU|Unpack"
)
_LATE_TYPES = "BitShift|Celu|Compress|Einsum|OneHot|Optional|Range|ReverseSequence|Unique"
_ABSENT = re.compile(
    rf"(no operator|not supported:) .*'(\S+\.)?({_LATE_OPERATORS})'"
    rf"|({_LATE_TYPES}).* cannot be \S+"
    r"|opset must be from \d+ to \d+, not 2\d|uses opset 2\d"
    r"|float6_\w+.* is not an element type"
    r"|is_onesided and inverse attributes cannot be enabled"
)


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
def pytest_runtest_call(item):
    is_old = onnx.defs.onnx_opset_version() < onnx_defs.DIALECT[""]
    if is_old and item.originalname in _NEED_NEW_RELEASES:
        pytest.skip("it holds for new releases of the dependencies")
    try:
        return (yield)
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOEXEC:
            pytest.skip("a program under qemu cannot start another")
        if is_old and (absent := _ABSENT.search(str(error))):
            pytest.skip(f"onnx {onnx.__version__}: {absent[0]}")
        raise
