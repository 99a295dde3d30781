"""Two ranks on this machine. Run as a program, this file is what each rank does."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opruntime
from opruntime.kernels import ranks
from tests.support import assert_close
from tests.training.models import assert_same_bits, classifier, examples

STEP_ROWS = [slice(0, 7), slice(7, 9)]


def train(rank=0, rows=slice(0, 9), distributed=False):
    """Each rank has weights of its own at first. The last batch of the fit has one example, so rank 1 gets none."""
    graph, optimizer = classifier(seed=rank, hidden=1024), opruntime.SGD(0.01, momentum=0.9)
    trainer = opruntime.Trainer(graph, "cross_entropy", "head.*", optimizer, seed=rank, distributed=distributed)
    loss = trainer.step({name: array[rows] for name, array in examples(9).items()})
    losses = trainer.fit(examples(15), epochs=2, batch_size=7)
    return {**trainer.graph.weights, "losses": np.array([loss, *losses]), **train_in_earnest(rank, rows, distributed)}


def train_in_earnest(rank, rows, distributed):
    """Rank 1's labels are all ignored in the first step, and the classes do not weigh the same."""
    loss, data = opruntime.CrossEntropy(class_weights=[1, 2, 5]), examples(9)
    optimizers = {"*.bias": opruntime.SGD(0.5), "*": opruntime.SGD(0.1, momentum=0.5)}
    settings = {"clip_norm": 0.1, "accumulate": 2, "distributed": distributed}
    trainer = opruntime.Trainer(classifier(seed=rank), loss, None, optimizers, **settings)
    own = {name: array[rows] for name, array in data.items()}
    trainer.step(own | {"target": np.where(np.arange(9) < 6, data["target"], -100)[rows]})
    trainer.update(trainer.gradients(own)[1])
    trainer.fit([own], epochs=2, validation=data)
    weights = {f"second {name}": array for name, array in trainer.weights.items()}
    return {**weights, "validation": np.array(trainer.validation_losses)}


def check_allreduce(rank):
    """The ranks' sizes differ so that one would bet wrongly, or skip generated code, if plans were allowed to."""
    b = opruntime.Builder()
    x, other = b.input("x", np.float32, ["n"]), b.input("other", np.float32, ["m"])
    total, count = b.Allreduce(b.ReduceSum(x * x), np.array([rank + 1]))
    graph = b.build(y=total * (rank + 1), count=count, again=b.Allreduce(b.ReduceSum(x + other)))
    size = 10_000 if rank else 3
    feeds = {"x": np.ones(size, np.float32), "other": np.ones(1, np.float32)}
    assert [y.item() for y in opruntime.Session(graph).run(None, feeds)] == [10_003 * (rank + 1), 3, 20_006]
    _, gradient = opruntime.Session(opruntime.grad(graph, "y", "x")).run(None, feeds)
    assert gradient.tolist() == [6] * size


def check_resuming(rank, path):
    """From the middle of an accumulation."""
    own = {name: array[STEP_ROWS[rank]] for name, array in examples(9).items()}
    settings = {"clip_norm": 0.1, "accumulate": 2, "distributed": True}
    whole, resumed = (
        opruntime.Trainer(classifier(), "cross_entropy", None, opruntime.SGD(0.1, momentum=0.5), **settings)
        for _ in range(2)
    )
    for _ in range(3):
        whole.step(own)
    whole.save_checkpoint(path)
    resumed.load_checkpoint(path)
    for trainer in (whole, resumed):
        trainer.step(own)
    assert_same_bits(resumed.weights, whole.weights)


def act_as_rank(scenario, folder):
    rank = ranks.world().rank
    if scenario == "train":
        check_allreduce(rank)
        check_resuming(rank, Path(folder, "state.npz"))
        np.savez(Path(folder, f"{rank}.npz"), **train(rank, STEP_ROWS[rank], distributed=True))
        return
    trainer = opruntime.Trainer(classifier(), "cross_entropy", distributed=True)
    trainer.step(examples(4))
    if rank == 1 and scenario == "exit":
        sys.exit(0)
    trainer.step(examples(4, np.float64 if rank == 1 else np.float32))


def launch(scenario, folder):
    if sys.platform == "win32":
        pytest.skip("the tests install no MPI on Windows")
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [mpiexec, "-launcher", "fork", "-n", "2", sys.executable, "-m", "tests.training.test_distributed"]
    root = Path(__file__).parents[2]
    return subprocess.run([*command, scenario, folder], cwd=root, capture_output=True, text=True, timeout=180)


def test_two_ranks_reach_the_weights_of_one_process(tmp_path):
    job = launch("train", tmp_path)
    assert job.returncode == 0, job.stderr
    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(2))
    assert_same_bits(first, second)
    for name, expected in train().items():
        assert_close(first[name], expected)


@pytest.mark.parametrize(("scenario", "cause"), [("bad feed", "must be float32"), ("exit", "rank 1 has failed or")])
def test_a_rank_that_stops_ends_the_job(scenario, cause, tmp_path):
    job = launch(scenario, tmp_path)
    assert job.returncode != 0
    assert cause in job.stderr
    assert "rank 1 has failed" in job.stderr


def test_without_mpi4py_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setattr(ranks, "world", ranks.world.__wrapped__)
    with pytest.raises(opruntime.Error, match=r"opruntime\[mpi\]"):
        opruntime.Trainer(classifier(), "cross_entropy", distributed=True)


if __name__ == "__main__":
    act_as_rank(*sys.argv[1:])
