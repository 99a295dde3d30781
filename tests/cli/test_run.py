from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import opruntime


@pytest.mark.parametrize("source", ["x=x.npy", "x.npy", "x=all.npz", "all.npz", "unnamed.npz", "x=x.pb", "a=b.pb"])
def test_every_spelling_of_an_input(cli, layer, source):
    x, w = layer
    np.savez("all.npz", x=x)
    np.savez("unnamed.npz", x)
    for name in ("x.pb", "a=b.pb"):
        onnx.save_tensor(onnx.numpy_helper.from_array(x), name)
    assert "float32[2, 4]" in cli(f"run m.onnx --input {source} --output y.npz").out
    np.testing.assert_allclose(np.load("y.npz")["y"], np.tanh(x @ w), atol=1e-6)


def test_fetching_an_intermediate_into_each_format(cli, layer):
    x, w = layer
    cli("run m.onnx -i x.npy --fetch h -o h.npy --kernels numpy --threads 1")
    cli("run m.onnx -i x.npy --fetch h -o h.pb")
    np.testing.assert_allclose(np.load("h.npy"), x @ w, atol=1e-6)
    np.testing.assert_allclose(onnx.numpy_helper.to_array(onnx.load_tensor("h.pb")), x @ w, atol=1e-6)


def test_made_up_inputs_follow_dim_and_seed(cli, layer):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        cli(f"run m.onnx --dim batch=5 --seed {seed} -o {name}.npy")
    a, b, c = (np.load(f"{name}.npy") for name in "abc")
    assert a.shape == (5, 4) and np.array_equal(a, b) and not np.array_equal(a, c)


def test_shape_settles_sizes_that_have_no_name(cli, write_model):
    write_model("g (float[?, ?] x) => (float[?, ?] y) { y = Neg(x) }")
    assert "float32[2, 5]" in cli("run m.onnx --shape x=n,5 --dim n=2").out


def test_made_up_channels_follow_the_weights(cli):
    b = opruntime.Builder()
    image = b.Transpose(b.input("x", np.float32, [None] * 4), perm=[0, 3, 1, 2])
    opruntime.save(b.build(y=b.Conv(image, np.ones((2, 5, 1, 1), np.float32))), "m.onnx")
    assert "x float32[1, 224, 224, 5]" in cli("run m.onnx --kernels numpy").out


def test_made_up_inputs_suit_a_language_model(cli, write_model):
    write_model("""g (int64[batch, seq] ids, int64[batch, seq] attention_mask, int64[batch] lengths)
        => (float[batch, seq] y, int64[batch, seq] mask, int64[batch] n) <float[3] table = {1, 2, 3}> {
        y = Gather(table, ids)  mask = Identity(attention_mask)  n = Identity(lengths) }""")
    cli("run m.onnx --dim seq=40 -o y.npz")
    saved = np.load("y.npz")
    assert set(saved["y"].flat) == {1, 2, 3} and saved["mask"].all() and saved["n"].tolist() == [40]


def test_names_are_neither_paths_nor_keywords_nor_escapes(cli, tmp_path):
    names = ["../x", "/a/b", "file", "allow_pickle", "[red]a[/blue]", ":smile:", "a=b"]
    b = opruntime.Builder()
    x = b.input("in\x1b[2J", np.float32, [])
    outputs = {name: x + float(i) for i, name in enumerate([*names, "nul\0\x1b[2J"])}
    opruntime.save(b.build(**outputs), "m.onnx")
    out = cli("run m.onnx -o y.npz").out
    assert [np.load("y.npz")[name] for name in names] == list(range(1, 1 + len(names)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "y.npz"]
    assert all(name in out for name in names)
    for command in ("run", "inspect", "inspect --json", "draw", "check", "profile"):
        assert "\x1b" not in cli(f"{command} m.onnx").out


def test_strings_narrow_floats_and_containers_save_without_pickles(cli):
    b = opruntime.Builder()
    words, narrow = b.input("words", str, [2]), b.input("narrow", ml_dtypes.bfloat16, [1, 2])
    wide = b.Cast(narrow, to=np.float32)
    graph = b.build(
        twice=b.StringConcat(words, words),
        same=b.Identity(narrow),
        items=b.SequenceConstruct(wide, -wide),
        scores=b.ZipMap(wide, classlabels_strings=["cat", "dog"]),
    )
    opruntime.save(graph, "m.onnx")
    np.savez("in.npz", words=["a", "é"], narrow=np.float32([[0.5, 2]]))
    cli("run m.onnx -i in.npz -o y.npz")
    assert {key: array.tolist() for key, array in np.load("y.npz").items()} == {
        "twice": ["aa", "éé"],
        "same": [[0.5, 2]],
        "items.0": [[0.5, 2]],
        "items.1": [[-0.5, -2]],
        "scores.keys": ["cat", "dog"],
        "scores.values": [[0.5, 2]],
    }


def test_a_sequence_is_fed_from_an_archive(cli, write_model):
    write_model("g (seq(float[n]) s) => (float[m] y) { y = ConcatFromSequence <axis = 0> (s) }")
    np.savez("s.npz", **{"s.0": np.float32([1]), "s.1": np.float32([2, 3])})
    cli("run m.onnx -i s.npz -o y.npy")
    assert np.load("y.npy").tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.onnx", "does not exist"),
        ("run x.npy", "not an ONNX model"),
        ("run m.onnx -i z=x.npy", "no value named 'z'"),
        ("run m.onnx -i x=absent.npy", "does not exist"),
        ("run m.onnx -i x=x.npy -i x=x.npy", "given twice"),
        ("run m.onnx -i x.npy -i x.npy", "no input of the model is left"),
        ("run m.onnx -i doubles.npy", "must be float32, but the feed is float64"),
        ("run m.onnx -i pickled.npy", "pickled"),
        ("run m.onnx -i junk.npy", "cannot be read"),
        ("run m.onnx -i junk.npz", "cannot be read"),
        ("run m.onnx -i junk.pb", "does not hold"),
        ("run m.onnx -i x.csv", ".npy, .npz or .pb"),
        ("run m.onnx --dim bach=2", "Did you mean 'batch'"),
        ("run m.onnx --dim batch=-1", "whole number"),
        ("run m.onnx --dim batch=1000000000000", "limit"),
        ("run m.onnx --shape x", "--shape takes"),
        ("run m.onnx --shape x=1,5", "must be equal"),
        ("run m.onnx --shape z=1,3", "no input named 'z'"),
        ("run m.onnx --fetch hh", "Did you mean 'h'"),
        ("run m.onnx --fetch h --fetch y -o y.npy", "holds one tensor"),
        ("run m.onnx -o absent/y.npz", "folder does not exist"),
        ("run m.onnx -o .", "not a regular file"),
        ("run m.onnx -i x.npy -o x.npy", "being read"),
        ("run m.onnx --timeout 0", "timeout"),
        ("grad m.onnx --of y --wrt z -o b.onnx", "no value named 'z'"),
        ("grad m.onnx --of y=dy --of h --wrt x -o b.onnx", "every --of"),
        ("grad m.onnx --of y --wrt x -o ./m.onnx", "being read"),
        ("convert m.onnx -o b.onnx --opset 3", "opset must be"),
        ("inspect junk.pb", "junk.pb"),
        ("draw m.onnx -o m.jpeg", ".svg"),
        ("check m.onnx --data .", "holds no test data"),
        ("profile m.onnx --trace m.onnx", "being read"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(cli, layer, line, cause):
    np.save("doubles.npy", np.zeros((1, 3)))
    np.save("pickled.npy", np.array([{}]))
    for suffix in ("npy", "npz", "pb"):
        Path(f"junk.{suffix}").write_bytes(b"\xff not what it seems")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    (message,) = cli(line, status=1).err.splitlines()
    assert cause in message
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
