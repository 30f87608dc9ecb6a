import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import tensorvfs as tv
from tensorvfs.cli.ckpt import shared, viewing
from tensorvfs.cli.main import tvfs
from tests.checkpoint import crafting, samples
from tests.checkpoint.samples import FIXTURES, TENSORS
from tests.support import command
from tests.support.stores import read, upload, write


def ckpt(*arguments, status=0):
    result = CliRunner().invoke(tvfs, ["ckpt", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_ls():
    lines = ckpt("ls", FIXTURES / "v1").splitlines()
    assert lines[4].split() == ["grid", "float32", "[4,", "3]", "48", "B"]
    assert lines[-1].startswith("6 tensors, 20 parameters, 105 B in")
    listed = ckpt("ls", FIXTURES / "v2", "--json", "--exclude", "words")["tensors"]
    assert listed == [
        {
            "name": name,
            "dtype": array.dtype.name,
            "shape": list(array.shape),
            "nbytes": array.nbytes,
        }
        for name, array in list(TENSORS.items())[:-1]
    ]
    assert "_CHECKPOINTABLE_OBJECT_GRAPH" in ckpt("ls", FIXTURES / "object")


def test_ls_as_a_tree():
    output = ckpt("ls", "--tree", FIXTURES / "object")
    assert "optimizer state" in output and "dense/kernel" in output
    assert len(ckpt("ls", "--depth", 0, FIXTURES / "object").splitlines()) == 4
    assert ckpt("ls", "--tree", "--json", FIXTURES / "object")["scopes"][0]["parameters"] == 10


def test_show():
    assert (
        ckpt("show", FIXTURES / "v1", "grid", "--slice", "1:3, -1")
        == "grid  float32  [4, 3]\n[5. 8.]\n"
    )
    assert ckpt("show", FIXTURES / "object", "dense/bias:0", "--json")["shape"] == [3]
    assert ckpt("show", FIXTURES / "v2", "words", "--json")["values"] == ["alpha", "", "nul\0"]
    assert "out of bounds" in ckpt("show", FIXTURES / "v2", "grid", "--slice", "9", status=2)
    assert "did you mean 'grid'" in ckpt("show", FIXTURES / "v2", "gird", status=1)


@pytest.mark.parametrize("shape", [(2_000_000,), (1000, 5, 400), (7, 6, 8, 6000)], ids=str)
def test_show_streams_a_large_tensor_and_still_checks_it(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(viewing, "_LARGEST_READ", 1000)
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    prefix = tv.save_checkpoint(tmp_path / "model", {"w": values})
    monkeypatch.delattr(type(tv.load_checkpoint(prefix)["w"]), "numpy")
    assert ckpt("show", prefix, "w").partition("\n")[2] == f"{values}\n"
    crafting.flip(f"{prefix}.data-00000-of-00001", 5_000_000)
    assert "checksum" in ckpt("show", prefix, "w", status=1)


def test_in_a_terminal_long_names_fold_and_lose_only_their_common_ending(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "24")
    names = ["encoder/layer_10/attention/kernel/.ATTRIBUTES/VARIABLE_VALUE", "b"]
    shared.print_by_name(("NAME", "MAX"), [(name, "1") for name in names])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["encoder/layer_10/"],
        ["attention/kernel", "1"],
        ["b", "1"],
    ]


def test_an_error_is_one_line_on_standard_error(tmp_path):
    (tmp_path / "model.index").write_bytes(b"<html>")
    result = command.tvfs("ckpt", "ls", tmp_path, check=1)
    assert not result.stdout and result.stderr.count("\n") == 1 and "HTML" in result.stderr


def test_control_characters_never_reach_the_terminal(tmp_path):
    name = "a\x1b[2J\nb"
    one, two = (
        tv.save_checkpoint(tmp_path / f"\x1b{n}", {name: n, "s": "\x1b"}) for n in (0.0, np.nan)
    )
    outputs = [
        ckpt("ls", one),
        ckpt("ls", "--tree", one),
        ckpt("show", one, name) + ckpt("show", one, "s"),
        ckpt("stats", two, status=1),
        ckpt("diff", one, two, status=1),
        ckpt("edit", one, tmp_path / "out", "--rename", "a", "\x1b", "--dry-run"),
    ]
    assert all("\x1b" not in output and "\\x1b[2J\\nb" in output for output in outputs)


def test_findings_exit_with_1_in_text_and_in_json(tmp_path):
    prefix = samples.copy_of("v2", tmp_path)
    assert ckpt("verify", prefix).startswith("ok: 6 tensors")
    assert "no differences" in ckpt("diff", prefix, FIXTURES / "v1")
    crafting.flip(f"{prefix}.data-00000-of-00001", 3)
    assert "flipped bits" in ckpt("verify", prefix, status=1)
    assert ckpt("verify", prefix, "--json", status=1)["damage"][0]["tensor"] == "bias"
    bad = tv.save_checkpoint(tmp_path / "bad", TENSORS | {"bias": np.float32([1, 2, np.inf])})
    assert ckpt("stats", bad, "--json", status=1)["tensors"][0]["inf"] == 1
    assert (
        ckpt("diff", bad, FIXTURES / "v1", "--json", status=1)["tensors"][0]["max_error"] == "inf"
    )


def test_the_commands_together_on_every_backend(root):
    upload(FIXTURES / "object", f"{root}/in")
    assert "no state file" in ckpt("latest", f"{root}/none", status=1)
    assert ckpt("cp", f"{root}/in", f"{root}/run/a") == f"{root}/run/a\n"
    write(f"{root}/run/checkpoint", b'model_checkpoint_path: "a"')
    assert ckpt("latest", f"{root}/run") == f"{root}/run/a\n"

    write(f"{root}/names.txt", b"dense/kernel -> linear.weight\r\n")
    edit = [
        "edit",
        f"{root}/run",
        f"{root}/m.safetensors",
        "--strip-optimizer",
        "--drop",
        "iterator",
    ]
    edit += ["--mapping", f"{root}/names.txt", "--dtype", "float16"]
    plan = ckpt(*edit, "--dry-run")
    assert "-> linear.weight" in plan and "drop    optimizer/" in plan and "saves" in plan
    assert ckpt(*edit, "--json")["tensors"] == 3
    assert "--overwrite" in ckpt(*edit, status=1)
    assert "wrote 3 tensors" in ckpt("convert", f"{root}/m.safetensors", f"{root}/back")
    ckpt(
        "average",
        f"{root}/back",
        f"{root}/m.safetensors",
        f"{root}/mean",
        "--max-shard-size",
        "1MB",
    )

    ckpt("diff", f"{root}/mean", f"{root}/back", "--html", f"{root}/page.html")
    assert "--overwrite" in ckpt("stats", f"{root}/mean", "--html", f"{root}/page.html", status=3)
    assert "█" in ckpt("stats", f"{root}/mean", "--html", f"{root}/page.html", "--overwrite")
    assert b"Checkpoint statistics" in read(f"{root}/page.html")

    write(f"{root}/run/z.data-00000-of-00009", b"left")
    assert "0 leftovers" in ckpt("gc", f"{root}/run")
    kept = ckpt("gc", f"{root}/run", "--older-than", "0s")
    assert "z.data-00000-of-00009" in kept and "deleted 0" in kept and "add --unindexed" in kept
    everything = ["gc", root, "-r", "--older-than", "0"]
    assert len(ckpt(*everything, "--json")["kept"]) == 1
    assert "would delete 1 leftover" in ckpt(*everything, "--unindexed", "--dry-run")
    assert len(ckpt(*everything, "--unindexed", "--json")["leftovers"]) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["ls"],
        ["gc", ".", "--older-than", "5"],
        ["gc", ".", "--older-than", "9999999999999d"],
        ["convert", "a", "b", "--max-shard-size", "big"],
    ],
    ids=" ".join,
)
def test_wrong_usage_exits_with_2(arguments):
    assert "Usage" in ckpt(*arguments, status=2)
