"""``ls --versions``, ``--version-id`` and ``restore``, in buckets that keep versions."""

import random
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FilesystemWrapper, FileVersion, counters
from tensorvfs.testing import check_filesystem
from tensorvfs.transfer import restoring
from tensorvfs.transfer.past_saves import with_its_save
from tests.commands.test_model_backups import OPTIMIZER, model, one_file_step, without
from tests.files.support import make
from tests.servers.azure import ACCOUNT
from tests.servers.azure_versions import Versioning
from tests.servers.proxy import faulty_proxy, pass_on
from tests.support.stores import read, write


def on(*stores):
    return pytest.mark.parametrize("bucket", stores, indirect=True)


everywhere = on("s3", "minio", "gcs", "azure")
needs_tzset = pytest.mark.skipif(not hasattr(time, "tzset"), reason="Here time has no tzset")


class Bucket:
    """A new bucket with versioning, behind a proxy. ``uri`` is a folder in it."""

    def __init__(self, store, server, proxy):
        self.store, self.server, self.proxy, self.name = store, server, proxy, uuid.uuid4().hex
        self.scheme = {"gcs": "gs", "azure": "az"}.get(store, "s3")
        self.uri, self.serve = f"{self.scheme}://{self.name}/run", pass_on
        server.create_bucket(self.name)
        if store == "azure":
            self.serve = Versioning(server)
        proxy.inject(self.serve)
        self.keep_versions(True)
        tv.configure(self.scheme, endpoint=proxy.endpoint + f"/{ACCOUNT}" * (store == "azure"))

    def keep_versions(self, is_on):
        if self.store == "gcs":
            self.server.bucket(self.name).is_versioned = is_on
        elif self.store == "azure":
            self.serve.is_on = is_on
        else:
            status = {"Status": "Enabled" if is_on else "Suspended"}
            self.server.client.put_bucket_versioning(
                Bucket=self.name, VersioningConfiguration=status
            )

    def write(self, **contents):
        for name, content in contents.items():
            self.put(name, content)

    def put(self, name, content):
        filesystem, path = tv.resolve(f"{self.uri}/{name}")
        with filesystem.new_writable_file(path) as file:
            file.append(content)

    def mark(self):
        """Return a time after all changes so far, and before the next. moto counts seconds."""
        time.sleep(0.01)
        now = datetime.now(UTC).isoformat()
        time.sleep(1.01 - time.time() % 1 if self.store == "s3" else 0.11)
        return now

    def tree(self):
        filesystem, path = tv.resolve(self.uri)
        with suppress(errors.NotFoundError):
            names = [
                n for n, each in filesystem.scan(path, recursive=True) if not each.is_directory
            ]
            return {name: read(f"{self.uri}/{name}") for name in names}
        return {}

    def versions(self):
        filesystem, path = tv.resolve(self.uri)
        histories = filesystem.scan_versions(path, recursive=True)
        return {(name, v.id) for name, history in histories for v in history if v.statistics}

    def after_each_change(self, look):
        """Call a function after every request that may have changed something."""

        def serve(exchange):
            reply = exchange.reply

            def late(*answer):
                try:
                    look()
                finally:
                    reply(*answer)

            if exchange.method not in ("GET", "HEAD"):
                exchange.reply = late
            self.serve(exchange)

        self.proxy.inject(serve)


@pytest.fixture(params=["minio", "gcs"])
def bucket(request):
    server = request.getfixturevalue(f"{request.param}_server")
    with faulty_proxy(server.endpoint) as proxy:
        bucket = Bucket(request.param, server, proxy)
        yield bucket
        tv.unregister_filesystem(bucket.scheme)


def weights(value):
    return {name: np.full(300, value, np.float32) for name in "abc"}


def values_in(uri):
    with tv.load_checkpoint(uri) as checkpoint:
        return {float(each) for name in "abc" for each in checkpoint.get_tensor(name)}


@everywhere
def test_the_rules_for_versions_hold(bucket):
    report = check_filesystem(bucket.uri, topics=["versions"])
    assert {each.outcome for each in report.results} == {"passed"}, report.results


@everywhere
def test_ls_shows_each_history_newest_first(bucket, tvfs):
    odd = "a b+%2F&é?versionId=1"
    bucket.write(a=b"1", gone=b"22")
    bucket.put(f"deep/{odd}", b"333")
    bucket.mark()
    bucket.write(a=b"4444")
    tvfs("rm", "-r", f"{bucket.uri}/gone", f"{bucket.uri}/deep")
    rows = [line.split() for line in tvfs("ls", "--versions", bucket.uri).lines]
    assert [(row[0], *row[-2:]) for row in rows] == [
        ("4", "current", "a"),
        ("1", "old", "a"),
        ("-", "-", "deep/"),
        ("-", "deleted", "gone"),
        ("2", "old", "gone"),
    ]
    records = tvfs("ls", "--versions", "--json", f"{bucket.uri}/d*/*").json
    assert [(each["type"], each["size"]) for each in records] == [("deletion", None), ("file", 3)]
    assert records[1]["uri"] == f"{bucket.uri}/deep/{odd}"
    assert tvfs("cat", records[1]["uri"], "--version-id", records[1]["version_id"]).stdout == "333"
    assert "no file or folder" in tvfs("ls", "--versions", f"{bucket.uri}/g", status=1).stderr
    tvfs("restore", f"{bucket.uri}/a", "--at", rows[1][1])  # The time as it is shown.
    assert bucket.tree() == {"a": b"1"}


@on("s3", "minio", "gcs")
def test_a_history_may_span_pages(bucket, tvfs, monkeypatch):
    for number in range(5):
        bucket.put("a b+", b"x" * number)
        bucket.put("z", b"x" * number)
    if bucket.store == "gcs":
        monkeypatch.setattr(bucket.server, "page_size", 3)
    else:  # A signature covers the query.
        from tensorvfs.plugins.s3.client import S3Client

        def call(self, request, real=S3Client.call, **options):
            request.query["max-keys"] = "3"
            return real(self, request, **options)

        monkeypatch.setattr(S3Client, "call", call)
    records = tvfs("ls", "--versions", "--json", f"{bucket.uri}/").json
    assert [each["size"] for each in records] == [4, 3, 2, 1, 0] * 2
    assert sum("versions" in each.query for each in bucket.proxy.seen) >= 4


@everywhere
@pytest.mark.sweep(1)
def test_a_version_is_read_and_copied_anywhere(bucket, tvfs, tmp_path):
    old, file = random.Random(0).randbytes(9 << 20), f"{bucket.uri}/a"
    bucket.write(a=old)
    bucket.write(a=b"new")
    id = tvfs("ls", "--versions", "--json", file).json[1]["version_id"]
    assert tvfs("cat", file, "--version-id", id, "--offset", "-5").stdout_bytes == old[-5:]
    assert tvfs("cp", file, "-", "--version-id", id).stdout_bytes == old
    tvfs("cp", file, tmp_path, "--version-id", id)
    assert (tmp_path / "a").read_bytes() == old
    counters.reset()
    tv.transfer.copy(file, f"{bucket.uri}/b", version_id=id)
    assert not counters.get("bytes_read")  # The server copies it.
    assert bucket.tree() == {"a": b"new", "b": old}
    for wrong in ("", "12345", "no such id", str(uuid.uuid4())):
        assert "has no version" in tvfs("cat", file, "--version-id", wrong, status=1).stderr
    assert "one file" in tvfs("cat", file, file, "--version-id", id, status=1).stderr


@on("s3", "minio")
def test_a_delete_marker_has_no_content(bucket, tvfs):
    bucket.write(a=b"1")
    tvfs("rm", file := f"{bucket.uri}/a")
    id = tvfs("ls", "--versions", "--json", file).json[0]["version_id"]
    for command in ("cat", "restore"):
        assert "has no version" in tvfs(command, file, "--version-id", id, status=1).stderr


@pytest.mark.parametrize("store", ["azure", "seaweedfs"])
def test_a_server_without_versions_never_passes_the_current_one_off(store, request, tvfs):
    write(file := request.getfixturevalue(f"{store}_root") + "/a", b"current")
    result = tvfs("cat", file, "--version-id", "2024-05-01T10:00:00.1234567Z", status=1)
    assert "has no version" in result.stderr
    assert "no earlier version" in tvfs("restore", file, status=1).stderr


@everywhere
def test_a_file_goes_back_one_step_or_to_a_given_version(bucket, tvfs):
    file = f"{bucket.uri}/a"
    bucket.write(a=b"first", ab=b"another")
    assert "no earlier version" in tvfs("restore", file, status=1).stderr
    bucket.write(a=b"other")
    before = bucket.versions()
    ids = [each["version_id"] for each in tvfs("ls", "--versions", "--json", file).json]
    assert f"would restore {file} to version {ids[1]}" in tvfs("restore", file, "--dry-run").stdout
    assert bucket.versions() == before
    (restored,) = tvfs("restore", file, "--json").json["restored"]
    assert (restored["version_id"], read(file)) == (ids[1], b"first")
    bucket.mark()
    tvfs("rm", file)
    bucket.mark()
    tvfs("restore", file)
    assert read(file) == b"first"
    tvfs("restore", file, "--version-id", ids[0])
    assert bucket.tree() == {"a": b"other", "ab": b"another"}
    assert bucket.versions() > before


@on("s3", "minio", "gcs")
def test_a_folder_becomes_as_it_was(bucket, tvfs):
    bucket.write(same=b"1", changed=b"2", deleted=b"3", deleted_before=b"4", back_later=b"5")
    bucket.mark()
    tvfs("rm", f"{bucket.uri}/deleted_before", f"{bucket.uri}/back_later")
    bucket.put("a/b" if bucket.store == "minio" else "a//b", b"6")  # MinIO refuses that name.
    then, old = bucket.mark(), bucket.tree()
    tvfs("rm", "-r", f"{bucket.uri}/deleted", f"{bucket.uri}/a")
    bucket.write(changed=b"7", back_later=b"8")
    write(f"{bucket.uri}/new/file", b"9")
    later, new, versions = bucket.mark(), bucket.tree(), bucket.versions()

    plan = tvfs("restore", bucket.uri, "--at", then, "--delete", "--dry-run", "--json").json
    assert (len(plan["restored"]), len(plan["deleted"]), bucket.versions()) == (3, 2, versions)
    result = tvfs("restore", bucket.uri, "--at", then)
    assert "2 files did not exist" in result.stderr
    assert "Restored 3 files" in result.stdout
    assert bucket.tree() == new | old
    assert not tvfs("restore", bucket.uri, "--at", then, "--delete", "--json").json["restored"]
    assert bucket.tree() == old
    assert not tv.gfile.exists(f"{bucket.uri}/new")
    tvfs("restore", bucket.uri, "--at", later, "--delete")
    assert bucket.tree() == new
    assert bucket.versions() > versions


def test_a_pattern_restores_only_its_matches(bucket, tvfs):
    for name in ("a.txt", "b.log", "logs/c.log"):
        bucket.put(name, b"old")
    then = bucket.mark()
    tvfs("rm", "-r", bucket.uri)
    bucket.write(**{"new.log": b"new", "new.txt": b"new"})
    tvfs("restore", f"{bucket.uri}/*log*", "--at", then, "--delete")
    assert bucket.tree() == {"b.log": b"old", "logs/c.log": b"old", "new.txt": b"new"}


def test_a_time_before_the_first_file_deletes_nothing(bucket, tvfs):
    bucket.write(a=b"1")
    for uri in (bucket.uri, f"{bucket.uri}/a"):
        assert "no version" in tvfs("restore", uri, "--at", "1d", "--delete", status=1).stderr
    assert bucket.tree() == {"a": b"1"}


def test_without_a_time_only_the_last_deletions_are_undone(bucket, tvfs):
    bucket.write(pruned=b"1", kept=b"2")
    assert "nothing in it was deleted" in tvfs("restore", bucket.uri).stderr
    tvfs("rm", f"{bucket.uri}/pruned")
    bucket.mark()
    bucket.write(a=b"3", b=b"4", c=b"5")
    for name in "abc":
        tvfs("rm", f"{bucket.uri}/{name}")
    bucket.mark()
    bucket.write(kept=b"newer")
    tvfs("restore", f"{bucket.uri}/c")  # As if a first run had got this far.
    for count in (2, 0):
        assert len(tvfs("restore", bucket.uri, "--json").json["restored"]) == count
        assert bucket.tree() == {"kept": b"newer", "a": b"3", "b": b"4", "c": b"5"}


@on("minio", "gcs", "azure")  # Suspended, moto forgets all versions.
def test_nothing_is_replaced_while_versioning_is_off(bucket, tvfs):
    bucket.write(a=b"old")
    then = bucket.mark()
    bucket.write(a=b"newer")
    bucket.keep_versions(False)
    bucket.write(a=b"only copy")
    assert "versioning is off" in tvfs("restore", bucket.uri, "--at", then, status=1).stderr
    assert bucket.tree() == {"a": b"only copy"}


@pytest.mark.parametrize("name", ["ckpt", "model.safetensors"])
@pytest.mark.parametrize("by", ["folder", "manifest", "shard"])
@on("minio", "gcs", "azure")
@pytest.mark.sweep(1)
def test_a_checkpoint_opens_whole_at_every_moment(bucket, tvfs, name, by, tmp_path):
    """The second save takes the names of the first, as most programs' do."""
    uri, seen = f"{bucket.uri}/{name}", []
    tv.save_checkpoint(uri, weights(1), max_shard_size=1500)
    then, old = bucket.mark(), bucket.tree()
    tv.save_checkpoint(tmp_path / name, weights(3), max_shard_size=1500)
    for file in sorted(tmp_path.iterdir(), key=lambda file: "index" in file.name):
        bucket.put(file.name, file.read_bytes())
    assert bucket.tree().keys() == old.keys()

    def look():
        try:
            seen.append(values_in(uri))
        except errors.OpError as error:
            seen.append(error)

    bucket.after_each_change(look)
    manifest, shard = (next(n for n in old if ("index" in n) == is_it) for is_it in (True, False))
    named = {"folder": "", "manifest": manifest, "shard": shard}[by]
    tvfs("restore", f"{bucket.uri}/{named}", "--at", then, "-j", 1)
    assert all(each in ({1}, {3}) for each in seen), seen
    assert (seen[0], seen[-1], bucket.tree()) == ({3}, {1}, old)


@everywhere
@pytest.mark.sweep(1)
def test_a_deleted_run_comes_back_data_first(bucket, tvfs):
    folder = tv.CheckpointDirectory(bucket.uri, 2)
    for step in (1, 2):
        folder.save(weights(step), step)
    for name in ("_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt", "d/data", "z/data"):
        bucket.put(f"orbax/{name}", b"{}")
    old, states = bucket.tree(), []
    bucket.mark()
    tvfs("rm", "-r", bucket.uri)
    bucket.after_each_change(lambda: states.append(bucket.tree().keys()))
    tvfs("restore", bucket.uri, "-j", 1)
    assert bucket.tree() == old
    for names in states:
        for name in names:
            if name.endswith(".index"):
                assert {each for each in old if each.startswith(name[:-5])} <= names
        assert "checkpoint" not in names or "ckpt-2.index" in names
        assert "orbax/_METADATA" not in names or {"orbax/d/data", "orbax/z/data"} <= names


@on("minio", "gcs", "azure")
def test_a_model_is_not_hidden_by_its_other_form(bucket, tvfs):
    uri = f"{bucket.uri}/model.safetensors"
    tv.save_checkpoint(uri, weights(1), max_shard_size=1500)
    sharded = bucket.mark()
    tv.save_checkpoint(uri, weights(2))
    bucket.mark()
    tvfs("restore", bucket.uri, "--at", sharded)
    assert values_in(uri) == {1}
    bucket.write(log=b"")
    bucket.mark()
    tvfs("rm", "-r", bucket.uri)
    result = tvfs("restore", bucket.uri)
    assert values_in(uri) == {1}
    assert ("does not record when" in result.stderr) == (bucket.store == "azure")


def test_a_checkpoint_whose_data_has_expired_replaces_no_whole_one(bucket, tvfs):
    uri = f"{bucket.uri}/ckpt"
    tv.save_checkpoint(uri, weights(1))
    then = bucket.mark()
    tv.save_checkpoint(uri, weights(2))
    name, id = min(each for each in bucket.versions() if "-of-00001" in each[0])
    if bucket.store == "gcs":
        kept = bucket.server.bucket(bucket.name).noncurrent
        kept[:] = [each for each in kept if each.resource["generation"] != id]
    else:
        bucket.server.client.delete_object(Bucket=bucket.name, Key=f"run/{name}", VersionId=id)
    result = tvfs("restore", bucket.uri, "--at", then, "--delete", status=1)
    assert "not whole" in result.stderr
    assert values_in(uri) == {2}


@on("gcs")
def test_a_view_restores_and_a_read_only_one_does_not(bucket, tvfs, config):
    bucket.write(a=b"old")
    bucket.write(a=b"new")
    config(f'[view]\nwraps = "{bucket.uri}"\n[fixed]\nwraps = "{bucket.uri}"\nlayers = "read_only"')
    assert "read-only" in tvfs("restore", "fixed://a", status=1).stderr
    tvfs("restore", "view://a")
    assert bucket.tree() == {"a": b"old"}


@on("gcs")
def test_versions_are_read_and_restored_through_a_layer_that_encrypts(bucket, tvfs, config):
    layer = 'layers = "examples.encrypted_layer:Encrypted"'
    config(f'[secret]\nwraps = "{bucket.uri}"\n{layer}\nkey = "{"7" * 64}"')
    write("secret://a", b"old words")
    write("secret://a", b"new")
    old = tvfs("ls", "--versions", "--json", "secret://a").json[1]
    assert old["size"] == 9
    assert tvfs("cat", "secret://a", "--version-id", old["version_id"]).stdout == "old words"
    tvfs("restore", "secret://a")
    assert read("secret://a") == b"old words"
    assert b"old words" not in bucket.tree()["a"]
    assert "presigned" in tvfs("presign", "secret://a", status=1).stderr


def test_what_makes_no_sense_is_refused(tvfs, tmp_path):
    assert "does not offer earlier versions" in tvfs("restore", tmp_path, status=1).stderr
    assert "does not offer" in tvfs("ls", "--versions", tmp_path, status=1).stderr
    for flags in (["--delete"], ["--at", "1h", "--version-id", "1"], ["--at", "yesterday"]):
        tvfs("restore", tmp_path, *flags, status=2)


@pytest.mark.parametrize("name", ["ckpt", "model.safetensors"])
@pytest.mark.parametrize("by", ["manifest", "shard", "deleted shard"])
@pytest.mark.sweep(1)
def test_one_file_undoes_a_sync_whole(bucket, tvfs, tmp_path, name, by):
    """A sync commits twice, so the manifest has a version in between, which lists other names."""
    for value in (1, 2):
        then = bucket.mark()
        tv.save_checkpoint(tmp_path / f"{value}/{name}", weights(value), max_shard_size=1500)
        tv.transfer.sync(tmp_path / str(value), bucket.uri)
    file = next(n for n in bucket.tree() if ("index" in n) == (by == "manifest"))
    if by == "deleted shard":
        tvfs("rm", f"{bucket.uri}/{file}")
    tvfs("restore", f"{bucket.uri}/{file}", *["--at", then] * (by != "manifest"))
    assert values_in(f"{bucket.uri}/{name}") == {1}


def test_undoing_rm_does_not_bring_back_the_model_that_a_save_replaced(bucket, tvfs):
    uri = f"{bucket.uri}/model.safetensors"
    tv.save_checkpoint(uri, weights(1))
    tv.save_checkpoint(uri, weights(2), max_shard_size=1500)
    time.sleep(2)
    tvfs("rm", "-r", bucket.uri)
    tvfs("restore", bucket.uri)
    assert values_in(uri) == {2}


@pytest.mark.parametrize("is_removed", [False, True])
@on("minio")
def test_an_old_optimizer_does_not_come_back_to_a_new_step(bucket, tvfs, tmp_path, is_removed):
    for step, files in enumerate([one_file_step(1), new := without(one_file_step(2), OPTIMIZER)]):
        make(f"{tmp_path}/{step}", files)
        tvfs("sync", "--delete", tmp_path / str(step), bucket.uri)
        time.sleep(1)
    if is_removed:
        tvfs("rm", "-r", bucket.uri)
    assert "saved again without it" in tvfs("restore", bucket.uri).stderr
    assert bucket.tree() == new


@on("minio", "azure")
def test_a_step_is_restored_whole_or_not_at_all(bucket, tvfs, tmp_path):
    for step in (1, 2):
        make(f"{tmp_path}/{step}", files := one_file_step(step) | {"scheduler.pt": b"same"})
        tvfs("sync", tmp_path / str(step), bucket.uri)
        bucket.mark()
    tvfs("restore", f"{bucket.uri}/model.safetensors", status=1)
    for doomed in (f"{bucket.uri}/{OPTIMIZER}", bucket.uri):
        tvfs("rm", "-r", doomed)
        tvfs("restore", bucket.uri)
        assert bucket.tree() == files


def test_files_that_stay_deleted_are_counted(bucket, tvfs):
    bucket.write(a=b"1", lock=b"")
    for name in ("a", "lock"):
        tvfs("rm", f"{bucket.uri}/{name}")
        bucket.mark()
        bucket.write(lock=b"")
    assert "1 file had been deleted before" in tvfs("restore", bucket.uri).stderr


@pytest.mark.parametrize(
    ("name", "neighbour"), [("ckpt-3", "ckpt-30"), ("model.safetensors", "model2.safetensors")]
)
@on("gcs", "azure")
def test_a_checkpoint_is_restored_by_the_name_that_loads_it(bucket, tvfs, name, neighbour):
    uri, beside = f"{bucket.uri}/{name}", f"{bucket.uri}/{neighbour}"
    tv.save_checkpoint(uri, weights(1), max_shard_size=1500)
    tv.save_checkpoint(beside, weights(1))
    then = bucket.mark()
    tv.save_checkpoint(uri, weights(2), max_shard_size=1500)
    tv.save_checkpoint(beside, weights(2))
    tvfs("restore", uri)
    assert values_in(uri) == {1}
    tv.save_checkpoint(uri, weights(3))  # A safetensors model is now one file of that very name.
    tvfs("restore", uri, "--at", then)
    assert (values_in(uri), values_in(beside)) == ({1}, {2})
    assert name not in bucket.tree()
    for other in (uri[:-1], f"{uri}/"):
        assert "no file or folder" in tvfs("restore", other, status=1).stderr


@on("gcs")
def test_a_time_in_the_future_is_refused(bucket, tvfs, monkeypatch):
    bucket.write(a=b"1")
    bucket.mark()
    bucket.write(a=b"2")
    for uri in (bucket.uri, f"{bucket.uri}/a"):
        assert "in the future" in tvfs("restore", uri, "--at", "2999-01-01", status=1).stderr
    shown = tvfs("ls", "--versions", bucket.uri).lines[1].split()[1]
    behind = SimpleNamespace(time_ns=lambda: time.time_ns() - 60 * 10**9)
    monkeypatch.setattr(restoring, "time", behind)  # Our clock may lag behind the store's.
    tvfs("restore", bucket.uri, "--at", shown)
    assert bucket.tree() == {"a": b"1"}


@pytest.fixture
def set_zone():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda zone: (patch.setenv("TZ", zone), time.tzset())
    time.tzset()


@on("gcs")
@needs_tzset
def test_a_listed_time_means_the_same_in_another_zone(bucket, tvfs, set_zone):
    for content in (b"1", b"2", b"3"):
        bucket.write(a=content)
        bucket.mark()
    set_zone("WEST+8")
    _, *shown, _, _, _ = tvfs("ls", "--versions", bucket.uri).lines[1].split()
    set_zone("EAST-5:30")
    tvfs("restore", bucket.uri, "--at", " ".join(shown))
    assert bucket.tree() == {"a": b"2"}


@needs_tzset
def test_a_local_time_that_came_twice_needs_its_zone(tvfs, tmp_path, set_zone):
    set_zone("CET-1CEST,M3.5.0,M10.5.0/3")
    refusal = tvfs("restore", tmp_path, "--at", "2025-10-26 02:30", status=2).stderr
    assert "2025-10-26T02:30:00+02:00 or 2025-10-26T02:30:00+01:00" in refusal


@on("minio")
def test_a_deleted_folder_is_gone_though_its_versions_are_kept(bucket, tvfs, tmp_path):
    (tmp_path / "m" / "sub").mkdir(parents=True)
    (tmp_path / "m" / "sub" / "a").write_bytes(b"1")
    tvfs("cp", "-r", tmp_path / "m", bucket.uri)
    tvfs("rm", "-r", bucket.uri)
    tvfs("stat", bucket.uri, status=1)
    tvfs("cp", "-r", tmp_path / "m", bucket.uri)
    assert bucket.tree() == {"sub/a": b"1"}
    check_filesystem(bucket.uri, rules=["deletes_trees", "moves_trees"]).assert_passed()


@on("minio", "gcs")
def test_files_written_since_their_deletion_are_reported(bucket, tvfs):
    bucket.write(state=b"1", a=b"2")
    bucket.mark()
    tvfs("rm", "-r", bucket.uri)
    bucket.mark()
    bucket.write(state=b"3")
    for _ in range(2):
        warning = tvfs("restore", bucket.uri).stderr
        assert "passed over 1 file" in warning and "state" in warning and "add --at" in warning
        assert bucket.tree() == {"state": b"3", "a": b"2"}


def upload_in_order(bucket, files, order):
    """Write these files of a model, as other tools do, and return the time of the index."""
    names, listed = sorted(files), None
    for number in order:
        bucket.put(names[number], files[names[number]])
        time.sleep(0.003)
        listed = datetime.now(UTC).isoformat() if "index" in names[number] else listed
        time.sleep(0.003)
    return listed


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (0, 1, 2)], ids=str)
@on("minio")
def test_the_index_need_not_have_arrived_last(bucket, tvfs, order):
    first, second, index = sorted(model(1))
    moments = []
    for step in (1, 2, 3):
        moments.append((upload_in_order(bucket, model(step), order), bucket.mark()))
    tvfs("restore", f"{bucket.uri}/model.safetensors")
    assert bucket.tree() == model(2)
    for name, step in ((index, 1), (second, 3), (first, 1)):
        tvfs("restore", f"{bucket.uri}/{name}", "--at", moments[step - 1][1])
        assert bucket.tree() == model(step)
    if order[-1] != 2:
        refusal = tvfs("restore", f"{bucket.uri}/{index}", "--at", moments[1][0], status=1).stderr
        assert "was being written" in refusal and bucket.tree() == model(1)


@pytest.mark.parametrize("shard", [0, 1])
@on("minio")
def test_a_shard_goes_back_with_its_own_save(bucket, tvfs, shard):
    for step in (1, 2, 3):
        upload_in_order(bucket, model(step), (0, 2, 1))
    tvfs("restore", f"{bucket.uri}/{sorted(model(1))[shard]}")
    assert bucket.tree() == model(2)


@on("minio")
def test_a_save_may_leave_a_shard_as_it_was(bucket, tvfs):
    for step, order in ((1, (0, 1, 2)), (2, (1, 2)), (3, (0, 1, 2))):
        upload_in_order(bucket, model(step), order)
        bucket.mark(), bucket.mark()
    tvfs("restore", f"{bucket.uri}/model.safetensors")
    frozen = min(model(1))
    assert bucket.tree() == model(2) | {frozen: model(1)[frozen]}


@pytest.mark.parametrize("name", ["ckpt", "model.safetensors"])
@on("minio")
def test_the_spare_shards_of_a_sync_stay_deleted(bucket, tvfs, tmp_path, name):
    for step in (1, 2):
        if name == "ckpt":
            tv.save_checkpoint(tmp_path / f"{step}/ckpt", weights(step), max_shard_size=1500)
        else:
            make(f"{tmp_path}/{step}", model(step))
        tv.transfer.sync(tmp_path / str(step), bucket.uri)
    whole = bucket.tree()
    assert "nothing in it was deleted" in tvfs("restore", bucket.uri).stderr
    tvfs("rm", "-r", bucket.uri)
    assert not tvfs("restore", bucket.uri).stderr and bucket.tree() == whole


@on("minio")
def test_an_overwritten_shard_goes_back_to_the_last_of_two_syncs(bucket, tvfs, tmp_path):
    for step in (1, 2):
        make(f"{tmp_path}/{step}", model(step))
        tv.transfer.sync(tmp_path / str(step), bucket.uri)
    time.sleep(1)
    bucket.put(shard := min(model(3)), model(3)[shard])
    tvfs("restore", f"{bucket.uri}/{shard}")
    assert bucket.tree() == model(2)


def test_a_shard_that_was_replaced_as_the_index_arrived_goes_back_with_its_save(memory_root):
    first, second, index = sorted(model(1))
    times = {first: (1000, 2000), second: (999, 1999), index: (1000, 2000)}
    files = {f"{name}@{step}": each for step in (1, 2) for name, each in model(step).items()}
    make(memory_root, files)

    class Versioned(FilesystemWrapper):
        def open_version(self, path, version_id):
            return self.inner.new_random_access_file(f"{path}@{version_id}")

    def version(name, step):
        found = Location.of(f"{memory_root}/{name}@{step}").stat()
        return FileVersion(id=str(step), time_nsec=times[name][step - 1] * 10**6, statistics=found)

    home = Location.of(memory_root)
    folder = Location(Versioned(home.filesystem), home.path, home.scheme)
    histories = {name: [version(name, 2), version(name, 1)] for name in times}
    chosen = with_its_save(folder, histories, first, histories[first][1])
    assert {name: each.id for name, each in chosen.items()} == dict.fromkeys(times, "1")
