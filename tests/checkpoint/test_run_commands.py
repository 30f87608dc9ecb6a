"""``tvfs ckpt log`` and its page, and a state's plain values in ``ls``, ``show`` and ``diff``."""

import json
import math
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.checkpoint import samples
from tests.checkpoint.test_commands import ckpt
from tests.checkpoint.test_runs import INF, LOSS, NAN, diverged, train
from tests.support.stores import read, write


def table(output):
    return [re.split(r"\s{2,}", line.strip()) for line in output.split("\n\n")[0].splitlines()]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, tag, kind=None):
        return [a for each, a in self.tags if each == tag and kind in (None, a.get("class"))]


def page_of(run):
    ckpt("log", run, "--html", run / "log.html", "--overwrite")
    return Page((run / "log.html").read_text("utf-8"))


def test_log_lists_each_step(root):
    folder = diverged(root, None, keep_best=LOSS, keep_every=200)
    header, *rows = table(output := ckpt("log", root))
    assert header == ["STEP", "TIME", "SIZE", "loss", "TENSORS", "NOTES"]
    assert [[row[0], *row[3:]] for row in rows] == [
        ["200", "3", "finite", "periodic"],
        ["300", "2", "finite", "best loss"],
        ["400", "NaN", "NaN", "periodic"],
        ["500", "NaN", "NaN"],
        ["600", "NaN", "NaN", "latest, periodic"],
    ]
    assert output.endswith(
        "first NaN or Inf at ckpt-400, in the metric loss, w; "
        "the last sound step before it is ckpt-300\n"
    )
    log = ckpt("log", root, "--json")
    step, files = log["steps"][2], ("ckpt-400.index", "ckpt-400.data-00000-of-00001")
    assert (log["first_bad"], step["prefix"]) == (400, f"{root}/ckpt-400")
    assert (step["metrics"], step["nan"], step["is_finite"]) == ({"loss": "nan"}, ["w"], False)
    assert step["nbytes"] == sum(len(read(f"{root}/{name}")) for name in files)
    assert step["time"] == folder.history()[2].time


def test_log_reads_no_weights(tmp_path):
    tv.CheckpointDirectory(tmp_path).save({"w": np.full(1 << 20, INF)})
    shard = tmp_path / "ckpt-1.data-00000-of-00001"
    shard.write_bytes(bytes(shard.stat().st_size))
    assert table(ckpt("log", tmp_path))[1][2:] == ["8.0 MiB", "Inf", "latest"]


def test_log_shows_a_rollback_and_prefers_a_bad_step_that_still_counts(tmp_path):
    folder = diverged(tmp_path, None)
    folder.roll_back(300)
    output = ckpt("log", tmp_path)
    assert [row[-1] for row in table(output)[2:4]] == ["latest, rolled back to", "set aside"]
    assert "at ckpt-400, in the metric loss, w; a rollback has set it aside" in output
    train(folder, {700: 1, 800: INF})
    assert ckpt("log", tmp_path, "--json")["first_bad"] == 800


def test_log_names_damage_and_goes_on(tmp_path):
    train(tv.CheckpointDirectory(tmp_path), dict.fromkeys(range(1, 5), 1))
    (tmp_path / "ckpt-1.index").unlink()
    (tmp_path / "ckpt-2.data-00000-of-00001").unlink()
    (tmp_path / "ckpt-3.index").write_bytes(read(f"{tmp_path}/ckpt-3.index")[:-1])
    tv.save_checkpoint(tmp_path / "ckpt-0", {"w": NAN})
    unlisted, gone, hollow, damaged, sound = ckpt("log", tmp_path, "--json")["steps"]
    assert (unlisted["is_unlisted"], unlisted["is_finite"]) == (True, None)
    assert gone["fault"] == "it is not there" and "00001 is missing" in hollow["fault"]
    assert "cut short" in damaged["fault"] and (sound["fault"], sound["is_finite"]) == (None, True)
    assert "3 with no record of NaN or Inf" in ckpt("log", tmp_path)


@pytest.mark.parametrize("has_state", [True, False])
def test_log_takes_checkpoints_of_both_versions(tmp_path, has_state):
    shutil.copy(samples.FIXTURES / "v1/model", tmp_path / "model.ckpt-9")
    for shard in (samples.FIXTURES / "v1-sharded").iterdir():
        shutil.copy(shard, tmp_path / shard.name.replace("model", "model.ckpt-10"))
    tv.save_checkpoint(tmp_path / "model.ckpt-11", {"w": 1})
    if has_state:
        names = ["model.ckpt-9", "model.ckpt-10-?????-of-00002", "model.ckpt-11"]
        lines = "".join(f'all_model_checkpoint_paths: "/gone/{name}"\n' for name in names)
        (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "/gone/{names[-1]}"\n{lines}')
    steps = ckpt("log", tmp_path, "--json")["steps"]
    found = [(each["number"], each["is_latest"], each["fault"]) for each in steps]
    assert found == [(9, False, None), (10, False, None), (11, True, None)]
    assert steps[0]["nbytes"] == (tmp_path / "model.ckpt-9").stat().st_size


def test_log_takes_a_trainers_step_folders(root):
    logged = [{"step": 5, "loss": 2.5, "epoch": 1}, {"step": 10, "loss": NAN}]
    logged.append({"step": 10, "eval_loss": 3})
    for step in (5, 10, 15):
        tv.save_checkpoint(f"{root}/checkpoint-{step}/model.safetensors", {"w": np.ones(2)})
        state = json.dumps({"global_step": step, "log_history": logged}) if step < 15 else "[]"
        write(f"{root}/checkpoint-{step}/trainer_state.json", state.encode())
    log = ckpt("log", root, "--json")
    metrics = [each["metrics"] for each in log["steps"]]
    assert metrics == [{"loss": 2.5}, {"loss": "nan", "eval_loss": 3}, {}]
    assert log["first_bad"] == 10 and "damaged" in log["steps"][2]["fault"]


def test_log_refuses_what_is_no_run(tmp_path):
    tv.save_checkpoint(tmp_path / "model", {"w": 1})
    for path, words in {
        "": "no state file",
        "model": "run's folder",
        "model.index": "file",
    }.items():
        assert words in ckpt("log", tmp_path / path, status=1)


def test_the_page_draws_each_metric_and_marks_the_first_bad_step(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path)
    for step, loss in {10: 3, 20: 1, 40: 2, 50: NAN}.items():
        folder.save({"w": NAN if step >= 40 else 0.0}, step, metrics={"loss": loss, "rate": 1})
    page = page_of(tmp_path)
    assert len(page.all("svg")) == 2 and page.texts.count("first NaN or Inf: step 40") == 2
    (x1, y1), (x2, y2), (x3, y3) = [
        (float(c["cx"]), float(c["cy"])) for c in page.all("circle")[:3]
    ]
    assert x3 - x1 == pytest.approx(3 * (x2 - x1), abs=0.3) and x2 > x1
    assert y2 - y1 == pytest.approx(2 * (y3 - y1), abs=0.3) and y2 > y1
    assert page.all("path", "first-bad")[0]["d"].startswith(f"M{x3} ")
    assert [row["id"] for row in page.all("tr", "bad")] == ["t2", "t3"]
    assert "--overwrite" in ckpt("log", tmp_path, "--html", tmp_path / "log.html", status=1)


@pytest.mark.parametrize(
    "losses",
    [[], [0], [NAN], [1, 1], [-1.7e308, 1.7e308], [5e-324, 1.7e308], [0, 5e-324], [1, 1 + 2e-16]],
    ids=str,
)
def test_the_page_draws_any_numbers_inside_its_chart(tmp_path, losses):
    folder = train(tv.CheckpointDirectory(tmp_path), dict(enumerate(losses)))
    folder.save({"w": 1}, 10**17)
    page = page_of(tmp_path)
    assert len(page.all("circle")) == sum(map(math.isfinite, losses))
    assert all(0 <= float(each["y"]) <= 230 for each in page.all("text"))
    assert all(24 <= float(each["cy"]) <= 204 for each in page.all("circle"))


def test_names_stay_text(tmp_path):
    name = '</title><script>"\x1b[31m\n# tensorvfs keeps x y'
    folder = tv.CheckpointDirectory(tmp_path, keep_best=tv.Best(name))
    folder.save({name: 1.0}, metrics={name: 1})
    folder.save({name: NAN}, metrics={name: NAN})
    assert tv.CheckpointDirectory(tmp_path).best_checkpoint == f"{tmp_path}/ckpt-1"
    output = ckpt("log", tmp_path)
    assert len(output.splitlines()) == 5 and output.count("\\x1b[31m") == 4
    assert not page_of(tmp_path).all("script")


# Plain values

STATE = {"w": np.ones(2), "step": 7, "config": {"name": "a\x1b", "betas": [0.9, 0.99], "best": INF}}


def test_ls_prints_plain_values(tmp_path):
    state = tv.save_state(tmp_path / "s", STATE | {"seed": 1 << 20_000})
    tensors, values, summary = ckpt("ls", state).split("\n\n")
    assert [row[0] for row in table(tensors)] == ["NAME", "w"] and summary.startswith("1 tensor,")
    assert table(values)[1:] == [
        ["step", "7"],
        ["config/name", "'a\\x1b'"],
        ["config/betas", "[0.9, 0.99]"],
        ["config/best", "inf"],
        ["seed", "0x1" + "0" * 57 + "..."],
    ]
    listed = ckpt("ls", state, "--json", "--include", "config", "--exclude", "*/name")
    assert listed["values"] == {"config/betas": [0.9, 0.99], "config/best": "inf"}
    assert listed["tensors"] == []
    assert int(ckpt("ls", state, "--json")["values"]["seed"], 16) == 1 << 20_000


def test_ls_lists_the_tensors_of_a_state_whose_shard_is_missing(tmp_path):
    state = tv.save_state(tmp_path / "s", STATE)
    (tmp_path / "s.data-00000-of-00001").unlink()
    with pytest.warns(UserWarning, match="plain values cannot be read"):
        assert "2 tensors" in ckpt("ls", state)


def test_show_prints_plain_values(tmp_path):
    state = tv.save_state(tmp_path / "s", STATE)
    assert ckpt("show", state, "step") == "7\n"
    assert ckpt("show", state, "config/betas", "--slice", "1") == "0.99\n"
    assert ckpt("show", state, "config/name", "--json")["value"] == "a\x1b"
    assert len(table(ckpt("show", state, "config"))) == 4
    assert ckpt("show", state, "_TENSORVFS_STATE", "--json")["values"]["step"] == 7
    assert "no tensor is named 'conf'" in ckpt("show", state, "conf", status=1)
    for name, index in (("step", "0"), ("config/betas", "2"), ("config/betas", "0,0")):
        assert "--slice" in ckpt("show", state, name, "--slice", index, status=2)


def test_show_prints_a_plain_value_of_another_format(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(2), "epoch": 3}, tmp_path / "last.pt")
    assert ckpt("show", tmp_path / "last.pt", "epoch") == "3\n"


def test_diff_names_the_value_and_not_the_bytes_that_hold_it(tmp_path):
    one = tv.save_state(tmp_path / "one", STATE | {"loss": 0.5})
    two = tv.save_state(tmp_path / "two", STATE | {"loss": 0.5001})
    output = ckpt("diff", one, two, status=1)
    assert table(output) == [["VALUE", "FIRST", "SECOND"], ["loss", "0.5", "0.5001"]]
    assert output.endswith("1 tensor and 5 other values: 1 different\n")
    assert tools.diff(one, two, atol=1e-3).ok and tools.diff(one, two, exclude="loss").ok


@pytest.mark.parametrize("other", [{"a": (1, 2)}, {"a": [1, 2.0]}, {"a": [1, 2], "b": {}}], ids=str)
def test_diff_still_finds_what_no_value_shows(tmp_path, other):
    one, two = (
        tv.save_state(tmp_path / "one", {"a": [1, 2]}),
        tv.save_state(tmp_path / "two", other),
    )
    assert "the containers, or the types of their items" in ckpt("diff", one, two, status=1)
