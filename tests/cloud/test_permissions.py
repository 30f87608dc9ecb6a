"""Jobs with no more rights than they need: real policies on MinIO, and roles on the fake GCS."""

from datetime import timedelta

import numpy as np
import pytest
from click.testing import CliRunner

import tensorvfs as tv
from tensorvfs.checkpoint.training.gc import collect_garbage
from tensorvfs.cli.main import tvfs
from tensorvfs.errors import NotFoundError, PermissionDeniedError
from tests.cloud.conftest import LARGE, on
from tests.servers.dialects import hide_missing_keys
from tests.servers.policies import user_below
from tests.servers.programs import BUCKET

WEIGHTS = {"w": np.frombuffer(LARGE, np.uint8), "b": np.arange(3)}


def run(*arguments, status=0):
    result = CliRunner().invoke(tvfs, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def confine(cloud, *actions, **rights):
    """Allow ``team/*`` alone, and give that folder's URI."""
    cloud.configure(**user_below(cloud.server, cloud.key("team"), *actions, **rights))
    return f"{cloud.uri}/team"


@pytest.fixture
def team(cloud, hides, monkeypatch):
    if cloud.scheme == "gs":
        restrict(cloud, monkeypatch, "buckets.get multipartUploads.list")
        cloud.server.folder = cloud.key("team/")
        yield f"{cloud.uri}/team"
        cloud.server.folder = ""
        return
    if hides:
        cloud.proxy.inject(hide_missing_keys)
    yield confine(cloud)


in_a_folder = pytest.mark.parametrize(
    ("cloud", "hides"), [("minio", False), ("minio", True), ("gcs", False)], indirect=["cloud"]
)


@in_a_folder
@pytest.mark.parametrize("below", ["", "/runs/7"])
def test_a_training_loop(cloud, team, below):
    folder = team + below
    assert tv.latest_checkpoint(folder) is None
    assert tv.get_checkpoint_state(folder) is None
    for step in range(3):  # Each is a new start of the job.
        with tv.CheckpointDirectory(folder, max_to_keep=2) as saves:
            state = saves.load_state() or {"step": 0}
            assert state["step"] == step
            saves.save_state({"step": step + 1, "w": np.full(4, step)}, background=step == 1)
    assert tv.latest_checkpoint(folder) == f"{folder}/ckpt-3"
    assert tv.load_state(folder)["step"] == 3
    assert [each[-6:] for each in run("ls", folder).split() if each.endswith("index")] == [
        ".index"
    ] * 2


@in_a_folder
def test_a_first_save_a_replacement_and_gc(cloud, team):
    for _ in range(2):
        tv.save_checkpoint(f"{team}/m", WEIGHTS)
    for path in (f"{team}/m", team):
        assert tv.load_variable(path, "w").tobytes() == LARGE
    with pytest.raises(NotFoundError, match="that folder has m"):
        tv.load_checkpoint(f"{team}/other")
    cloud.put("team/m.data-00000-of-00007", b"left behind")
    garbage = collect_garbage(team, older_than=timedelta(0), recursive=True)
    assert [each.uri for each in garbage] == [f"{team}/m.data-00000-of-00007"]
    assert "s3:ListBucketMultipartUploads" in garbage.skipped[0]
    assert "ListBucketMultipartUploads" in run("ckpt", "gc", team)


@in_a_folder
def test_checkpoint_tools(team):
    tv.save_checkpoint(f"{team}/m", {"b": np.arange(3)})
    assert "b" in run("ckpt", "ls", team)
    run("ckpt", "cp", team, f"{team}/kept/m")
    run("ckpt", "convert", f"{team}/m", f"{team}/out/m.safetensors")
    run("ckpt", "diff", f"{team}/kept", f"{team}/out/m.safetensors")
    for command in ("du", "tree", "find"):
        assert "team" in run(command, team)
    assert tv.gfile.isdir(team)
    assert tv.gfile.glob(f"{team}/*.index") == [f"{team}/m.index"]


@in_a_folder
def test_commands(cloud, team, tmp_path):
    (tmp_path / "up/sub").mkdir(parents=True)
    (tmp_path / "up/sub/a").write_bytes(LARGE)
    assert "no such" in run("ls", team, status=1)
    run("sync", tmp_path / "up", team)
    run("cp", tmp_path / "up/sub/a", team)
    run("cp", "-r", f"{team}/sub", f"{team}/copy")
    run("mv", f"{team}/copy", f"{team}/moved")
    run("mkdir", "-p", f"{team}/x/y")
    assert run("ls", team).split() == ["a", "moved/", "sub/", "x/"]
    assert "directory" in run("stat", team)
    assert f"{team}/sub/a" in run("ls", f"{team}/*/a")
    run("sync", team, tmp_path / "down")
    run("cp", "-r", team, tmp_path / "again")
    assert (tmp_path / "down/moved/a").read_bytes() == (tmp_path / "again/a").read_bytes() == LARGE
    run("rm", "-r", team)
    run("mkdir", "-p", f"{team}/x")
    assert cloud.server.keys(BUCKET, cloud.key("")) == ["team/", "team/x/"]


@on("minio")
def test_a_real_denial_is_never_taken_for_absence(cloud):
    for folder in ("team", "other"):
        tv.CheckpointDirectory(f"{cloud.uri}/{folder}").save({"b": np.arange(3)})
    team = confine(cloud, ["PutObject"])
    for folder in (team, f"{cloud.uri}/other"):
        for look in (tv.latest_checkpoint, tv.load_checkpoint):
            with pytest.raises(PermissionDeniedError, match="s3:GetObject"):
                look(folder)
        with pytest.raises(PermissionDeniedError):
            tv.gfile.exists(f"{folder}/checkpoint")
    with pytest.raises(PermissionDeniedError, match="s3:PutObject"):
        tv.save_checkpoint(f"{cloud.uri}/other/m", WEIGHTS)
    for folder in (cloud.uri, f"{cloud.uri}/other", f"s3://{BUCKET}"):
        assert "AccessDenied" in run("ls", folder, status=1)
    assert "AccessDenied" in run("rm", "-r", team, status=1)


@on("minio")
def test_tags_that_may_not_be_read_are_not_dropped(cloud):
    cloud.server.client.put_object(Bucket=BUCKET, Key=cloud.key("team/a"), Tagging="keep=me")
    confine(cloud)
    with pytest.raises(PermissionDeniedError, match="s3:GetObjectTagging"):
        cloud.fs.new_appendable_file(cloud.path("team/a"))


@on("minio")
def test_without_the_right_to_list(cloud):
    team = confine(cloud, may_list=False)
    cloud.proxy.inject(hide_missing_keys)
    for number in range(2):
        tv.save_checkpoint(f"{team}/m", {"n": np.array(number), **WEIGHTS}, max_shard_size="6MiB")
        assert tv.load_variable(f"{team}/m", "n") == number
    assert sum("00000-of" in name for name in cloud.server.keys(BUCKET, cloud.key(""))) == 1
    for needs_listing in (tv.latest_checkpoint, collect_garbage):
        with pytest.raises(PermissionDeniedError, match="s3:ListBucket"):
            needs_listing(team)


def restrict(cloud, monkeypatch, denied="", **settings):
    monkeypatch.setattr(cloud.server, "denied", set(denied.split()))
    monkeypatch.setattr(cloud.server, "settings", settings)
    monkeypatch.setattr(cloud.server, "soft_deleted", [])


@on("gcs")
@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"denied": "objects.delete buckets.get"},
        {"denied": "objects.delete objects.list"},
        {"denied": "multipartUploads.create multipartUploads.list"},
        {"retentionPolicy": {"retentionPeriod": "60"}},
    ],
    ids=str,
)
@pytest.mark.sweep(2)
def test_a_first_save_on_gcs_overwrites_nothing_and_is_billed_once(cloud, monkeypatch, rules):
    restrict(cloud, monkeypatch, **rules)
    assert tv.latest_checkpoint(f"{cloud.uri}/run") is None
    tv.save_checkpoint(f"{cloud.uri}/m", WEIGHTS)
    assert tv.load_variable(f"{cloud.uri}/m", "w").tobytes() == LARGE
    assert cloud.server.keys(BUCKET, cloud.key("")) == ["m.data-00000-of-00001", "m.index"]
    tv.save_checkpoint(f"{cloud.uri}/sharded", WEIGHTS, max_shard_size="6MiB")
    assert tv.load_variable(f"{cloud.uri}/sharded", "w").tobytes() == LARGE
    if "objects.list" not in cloud.server.denied:
        tv.CheckpointDirectory(f"{cloud.uri}/run").save_state({"step": 1})
    assert not cloud.server.soft_deleted
    assert any(each.is_part for each in cloud.proxy.seen) == (not rules)


@on("gcs")
def test_a_retention_policy_that_may_not_be_seen_costs_a_staging_object(cloud, monkeypatch):
    restrict(cloud, monkeypatch, "buckets.get", retentionPolicy={"retentionPeriod": "60"})
    for name in "ab":
        cloud.write(name, LARGE, if_absent=True)
        assert cloud.read(name) == LARGE
    assert len(cloud.fs.list_unfinished_writes(cloud.folder)) == 1


@on("gcs")
def test_a_class_with_a_minimum_duration_is_not_staged(cloud):
    cloud.configure(storage_class="COLDLINE")
    cloud.write("a", LARGE, if_absent=True)
    assert not any(".tvfs-" in each.target for each in cloud.proxy.seen)


@on("gcs")
def test_a_gcs_role_without_multipart_uploads(cloud, monkeypatch):
    restrict(cloud, monkeypatch, "multipartUploads.create multipartUploads.list buckets.get")
    saves = tv.CheckpointDirectory(cloud.uri, max_to_keep=1)
    for _ in range(2):
        saves.save(WEIGHTS)
    cloud.write("plain", LARGE)
    assert cloud.read("plain") == tv.load_variable(cloud.uri, "w").tobytes() == LARGE
    assert "storage.multipartUploads.list" in collect_garbage(cloud.uri).skipped[0]
    with pytest.raises(PermissionDeniedError, match=r"not have storage\.multipartUploads\.list"):
        cloud.fs.list_unfinished_writes(cloud.folder)
