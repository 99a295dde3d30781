"""From a predict net and its init net to a Graph."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.formats.caffe2 import value_info
from opruntime.formats.caffe2.interface import Use, needed_blobs, unread_results
from opruntime.formats.caffe2.translator import Translator
from opruntime.formats.caffe2.value_info import Declarations
from opruntime.ir import Builder, Graph, Value, registry
from opruntime.ir.builder import KERNEL_FAULTS
from opruntime.ir.types import FLOAT32


def import_net(net: Any, init: Any | None, source: Any, shapes: Any | None) -> Graph:
    """`source` is where the net came from, since a value_info.json may lie beside it."""
    check_roles(net, init)
    needed = needed_blobs(net)
    declared = value_info.beside(source) if shapes is None else value_info.read(shapes)
    for name in declared if shapes is not None else ():
        if name not in needed and name not in net.external_input:
            raise Error(f"a shape is given for {name!r}, which is no input of the net.{did_you_mean(name, needed)}")
    filled = {} if init is None else _run_init_net(init)
    data = data_blobs(net, needed, filled, declared)
    _check_provided(net, needed, {*filled, *declared}, has_init=init is not None)

    translator = Translator(net)
    for blob in dict.fromkeys([*data, *needed]):
        if blob in filled and blob not in data:
            translator.blobs[blob] = translator.b.constant(filled[blob], blob)
        else:
            translator.blobs[blob] = _declare(translator.b, blob, needed[blob], declared.get(blob), filled.get(blob))
    translator.translate()
    for blob in net.external_output:
        if blob not in translator.blobs:
            raise Error(f"the net lists the output {blob!r}, which no operator writes")
    outputs = translator.values(list(dict.fromkeys(net.external_output)) or unread_results(net))
    return translator.b.finish(outputs, prune=False)


def check_roles(net: Any, init: Any | None) -> None:
    """Refuse an init net in the place of a predict net, and the reverse."""
    computes = any(op.input for op in net.op)
    if init is not None and (unmet := _needed_by_init(init)):
        if not needed_blobs(net):
            raise Error(
                f"the init net and the predict net look swapped: the one given as the init net reads {unmet[0]!r}, "
                "and the other reads nothing"
            )
        raise Error(f"the init net reads {unmet[0]!r} before anything fills it; is it a predict net?")
    if not net.op:
        raise Error("the predict net has no operators")
    if not computes and not net.external_output:
        raise Error("this net only fills blobs, so it is an init net: give the predict net first, and this as `init`")


def _needed_by_init(init: Any) -> list[str]:
    try:
        return list(needed_blobs(init))
    except Error as error:
        raise Error(f"in the init net, {error}") from None


def data_blobs(
    net: Any, needed: Mapping[str, Use], filled: Mapping[str, np.ndarray], declared: Declarations
) -> list[str]:
    """The blobs that a caller feeds, in their listed order. An init net often fills them too, with a dummy."""

    def is_fed(blob: str, use: Use) -> bool:
        if use.is_weight:
            return False
        return blob not in filled or (use.is_data and filled[blob].size <= 1)

    data = [blob for blob, use in needed.items() if blob in declared or is_fed(blob, use)]
    listed = {blob: position for position, blob in enumerate(net.external_input)}
    data.sort(key=lambda blob: listed.get(blob, len(listed)))
    return data or [blob for blob, use in needed.items() if not use.is_weight][:1]


def _check_provided(net: Any, needed: Mapping[str, Use], provided: set[str], has_init: bool) -> None:
    listed = set(net.external_input)
    missing = [blob for blob in needed if blob not in provided]
    weights = [blob for blob in missing if needed[blob].is_weight]
    others = f" and {len(weights) - 1} more" * (len(weights) > 1)
    if weights and has_init:
        raise Error(
            f"the init net does not fill the weight {weights[0]!r} of a {needed[weights[0]].reader}{others}. "
            f"If that is meant to be an input, give its shape.{did_you_mean(weights[0], provided - set(needed))}"
        )
    for blob in missing:
        if listed and blob not in listed:
            raise Error(f"a {needed[blob].reader} reads {blob!r}, which is no external input and is not written before")
    if weights:
        message = f"no init net was given, so the weight {weights[0]!r}{others} must be fed like data"
        warnings.warn(message, stacklevel=4)


def _declare(b: Builder, blob: str, use: Use, declared: value_info.Declared | None, filled: np.ndarray | None) -> Value:
    dtype = use.dtype if filled is None or filled.dtype == FLOAT32 else filled.dtype
    if declared is not None:
        return b.input(blob, declared.dtype or dtype, declared.shape)
    if filled is not None and filled.size > 1 and use.rank in (None, filled.ndim):  # a sample, not a dummy
        return b.input(blob, filled.dtype, [None] * filled.ndim, default=filled)
    return b.input(blob, dtype, None if use.rank is None else [None] * use.rank)


def _run_init_net(init: Any) -> dict[str, np.ndarray]:
    """The blobs that the init net leaves. It runs once and mostly lists constants, so it needs no plan."""
    translator = Translator(init)
    try:
        translator.translate()
    except Error as error:
        raise Error(f"in the init net, {error}") from None
    arrays: dict[Value, Any] = {}
    for node in translator.b.nodes:
        if (kernel := node.op.kernel) is None:
            raise node.error("an init net that is loaded may only fill blobs and do simple arithmetic on them")
        inputs = [value and arrays.get(value, value.const) for value in node.inputs]
        try:
            with np.errstate(all="ignore"):
                results = kernel(*inputs, **registry.keywords(kernel, node.attrs, len(node.outputs)))
        except KERNEL_FAULTS as error:
            raise node.error(error) from None
        arrays.update(zip(node.outputs, map(np.asarray, registry.as_tuple(results))))
    return {blob: arrays[value] for blob, value in translator.blobs.items()}
