"""Branches and loops, from NetBuilder and from brew."""

import numpy as np
import pytest

import opruntime
from opruntime.caffe2 import brew, core, workspace
from opruntime.caffe2.model_helper import ModelHelper
from opruntime.caffe2.net_builder import NetBuilder, ops
from tests.support import assert_close, assert_exports


def branching_loop():
    """Three rounds, each of which squares x if it is below 3 and halves it if not, and adds it to the total."""
    with NetBuilder(initial_scope=["start"]) as builder:
        ops.Copy("start", "x")
        ops.Const(0, "round")
        ops.Const(0.0, "total")
        with ops.WhileNet():
            with ops.Condition():
                ops.LE([ops.Add(["round", ops.Const(1)], "round"), ops.Const(3)])
            with ops.IfNet(ops.LT(["x", ops.Const(3.0)])):
                ops.Pow("x", "x", exponent=2.0)
            with ops.Else():
                ops.Copy(ops.Scale("x", "half", scale=0.5), "x")
            ops.Add(["total", "x"], "total")
        ops.AddExternalOutput("total")
    return builder


@pytest.mark.parametrize(("start", "total", "slope"), [(2, 4 + 2 + 4, 4 + 2 + 8), (8, 4 + 2 + 4, 0.5 + 0.25 + 1)])
def test_blocks_run_differentiate_and_export(start, total, slope):
    (net,) = branching_loop().get()
    assert_exports(opruntime.load(net.Proto(), shapes={"start": []}), {"start": np.array(start, np.float32)})
    gradients = net.AddGradientOperators(["total"])
    workspace.FeedBlob("start", np.float32(start))
    workspace.RunNetOnce(net)
    assert_close(workspace.FetchBlobs(["total", gradients["start"], "round"]), [total, slope, 4])
    assert not workspace.HasBlob("half")


def test_a_plan_runs_in_a_workspace_of_its_own():
    plan, own = core.Plan("plan"), workspace.C.Workspace()
    plan.AddStep(core.to_execution_step(branching_loop()))
    own.create_blob("start").feed(np.float32(1))
    own.run(plan)
    assert own.blobs["total"].fetch() == 3 and not workspace.Blobs()


@pytest.mark.parametrize(("count", "expected"), [(0, 1), (3, -8)])
def test_brew(count, expected):
    model, test, body, negation = (ModelHelper() for _ in range(4))
    test.LT(["i", "count"], "goes_on")
    body.Iter("i", "i")
    body.Add(["y", "y"], "y")
    negation.Negative("y", "y")
    brew.loop(model, "goes_on", ["i", "count", "y"], body, test)
    brew.cond(model, "count", ["y"], negation)
    workspace.blobs.update(i=np.int64([0]), count=np.int64([count]), y=np.float32([1, 1]))
    workspace.RunNetOnce(model.net)
    assert workspace.FetchBlob("y").tolist() == [expected] * 2
