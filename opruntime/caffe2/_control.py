"""Writing If and While. Of the blobs that their subnets write, only the external ones outlive them."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from opruntime.caffe2._errors import NetError, as_runtime_errors
from opruntime.caffe2.core import BlobReference, Net
from opruntime.formats.caffe2.interface import needed_blobs
from opruntime.formats.caffe2.messages import NetDef


def _written(net: Any) -> list[str]:
    return [blob for op in net.op for blob in op.output] if net is not None else []


@as_runtime_errors()
def add_if(net: Net, condition: str, external: Container[str], then_net: Any, else_net: Any | None) -> None:
    results = [blob for blob in (*_written(then_net), *_written(else_net)) if blob in external]
    always = set(_written(then_net)) & set(_written(else_net))
    reads = [condition, *needed_blobs(then_net), *needed_blobs(else_net or NetDef())]
    reads += [blob for blob in results if blob not in always]
    _add(net, "If", condition, reads, results, then_net=then_net, else_net=else_net)


@as_runtime_errors()
def add_while(net: Net, condition: str, external: Container[str], loop_net: Any, cond_net: Any | None) -> None:
    results = [blob for blob in (*_written(cond_net), *_written(loop_net)) if blob in external]
    reads = list(needed_blobs(NetDef(op=[*(cond_net or NetDef()).op, *loop_net.op])))
    reads += [blob for blob in (condition, *results) if blob not in _written(cond_net)]
    _add(net, "While", condition, reads, results, loop_net=loop_net, cond_net=cond_net)


def _add(net: Net, type_: str, condition: str, reads: Iterable[str], results: Sequence[str], **subnets: Any) -> None:
    if not results:
        raise NetError(f"the {type_} writes no blob that is known outside it")
    names, results = list(dict.fromkeys(reads)), list(dict.fromkeys(results))
    # The gradient needs the inputs as they were, and most are overwritten.
    saved = [net.Copy(BlobReference(blob), net.NextName(f"{type_}_input")) for blob in names]
    outputs = list(map(BlobReference, results))
    getattr(net, type_)(saved, outputs, condition=condition, names=names, results=results, **subnets)
