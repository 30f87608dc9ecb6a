"""A real FSDP2 job's checkpoint, from S3 to transformers."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.support.command import tvfs
from tests.support.shared import PROJECT


@pytest.mark.slow
def test_transformers_gives_the_jobs_logits(tmp_path, s3_root):
    transformers = pytest.importorskip("transformers")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with ExitStack() as running:
        ranks = []
        for rank in "01":
            command = [sys.executable, "-m", "tests.dcp.fsdp_rank", rank, tmp_path, s3_root]
            ranks.append(
                running.enter_context(subprocess.Popen(command, cwd=PROJECT, env=loopback))
            )
            running.callback(ranks[-1].kill)
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    target = tmp_path / "hub/model.safetensors"
    tvfs("ckpt", "edit", s3_root, target, "--include", "net", "--rename", r"^net\.", "", check=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(target.parent)
    logits = model(torch.arange(20)[None]).logits
    assert logits.any() and torch.equal(logits, torch.load(tmp_path / "logits.pt"))
