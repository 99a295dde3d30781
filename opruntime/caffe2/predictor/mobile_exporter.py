"""A trained net as the init net and predict net that `workspace.Predictor` and `opruntime.load` take."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opruntime.caffe2 import core
from opruntime.caffe2._errors import as_runtime_errors
from opruntime.errors import Error
from opruntime.formats.caffe2.interface import needed_blobs, unread_results
from opruntime.formats.caffe2.messages import NetDef
from opruntime.formats.caffe2.operators.fillers import filler_for

__all__ = ["Export"]


@as_runtime_errors()
def Export(workspace: Any, net: Any, params: Iterable[str]) -> tuple[Any, Any]:
    """The init net holds `params` as they are in the workspace, and a dummy for each data input.

    It also holds the layers' other weights that the workspace has, such as the running means of SpatialBN.
    """
    predict_net = NetDef()
    predict_net.CopyFrom(core.net_def(net))
    needed = needed_blobs(predict_net)
    others = (blob for blob, use in needed.items() if use.is_weight and workspace.HasBlob(blob))
    stored = dict.fromkeys([*map(str, params), *others])
    inputs = [blob for blob in needed if blob not in stored]
    if missing := [blob for blob in inputs if needed[blob].is_weight]:
        raise Error(f"the workspace has no weight {missing[0]!r}; run the model's param_init_net first")
    fills = [_fill(blob, workspace.FetchBlob(blob)) for blob in stored]
    fills += [_fill(blob, np.zeros((1, 1), needed[blob].dtype)) for blob in inputs]
    predict_net.external_input[:] = [*inputs, *stored]
    predict_net.external_output[:] = list(predict_net.external_output) or unread_results(predict_net)
    return NetDef(op=fills), predict_net


def _fill(blob: str, array: np.ndarray) -> Any:
    type_, arguments = filler_for(array)
    return core.CreateOperator(type_, [], core.BlobReference(blob), **arguments)
