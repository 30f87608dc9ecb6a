"""A model folder stays one through the tools, and a folder of step folders is a run."""

import json
import os
import stat

import numpy as np
import pytest
from safetensors.numpy import load, save

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tests.commands.conftest import tvfs  # noqa: F401
from tests.files.support import contents, hooked, make

CONFIG = {"model_type": "toy", "dtype": "float32", "text_config": {"torch_dtype": "float32"}}
TOKENIZER = {"tokenizer.json": b"{}", "merges.txt": b"a b"}


def model(value, config=CONFIG):
    weights = save({"w": np.full(100, value, "f")})
    return {"model.safetensors": weights, "config.json": json.dumps(config).encode(), **TOKENIZER}


def value_in(path):
    return float(tv.load_variable(path, "w")[0])


def test_a_copy_takes_what_loading_needs_and_nothing_else(root):
    needed = model(1) | {"additional_chat_templates/tools.jinja": b"{{ tools }}"}
    make(f"{root}/hf", needed | {"secrets.txt": b"", "aws_config.json": b"", "train.py": b""})
    tools.copy_checkpoint(f"{root}/hf", f"{root}/out/")
    assert contents(f"{root}/out") == needed


def test_a_folder_of_pytorch_weights_is_copied_as_safetensors(tmp_path, memory_root):
    torch = pytest.importorskip("torch")
    make(str(tmp_path), beside := {"config.json": json.dumps(CONFIG).encode(), **TOKENIZER})
    torch.save({"w": torch.ones(100)}, tmp_path / "pytorch_model.bin")
    copy = tools.copy_checkpoint(tmp_path, f"{memory_root}/out/")
    assert copy == f"{memory_root}/out/model.safetensors"
    files = contents(f"{memory_root}/out")
    assert (load(files.pop("model.safetensors"))["w"] == 1).all() and files == beside
    tools.copy_checkpoint(tmp_path / "pytorch_model.bin", f"{memory_root}/same/")
    assert contents(f"{memory_root}/same") == contents(str(tmp_path))


def test_a_config_that_is_no_models_stays_behind(local_root):
    make(f"{local_root}/work", model(1, {"password": "x"}))
    tools.convert(f"{local_root}/work", f"{local_root}/out/")
    assert list(contents(f"{local_root}/out")) == ["model.safetensors"]


def test_a_cast_corrects_the_config(memory_root):
    make(f"{memory_root}/hf", model(1))
    planned = tools.convert(f"{memory_root}/hf", f"{memory_root}/out/", dry_run=True)
    assert planned.carried == ["merges.txt", "tokenizer.json", "config.json"]
    assert not tv.gfile.exists(f"{memory_root}/out")
    tools.convert(f"{memory_root}/hf", f"{memory_root}/out/", dtype="bfloat16")
    config = json.loads(contents(f"{memory_root}/out")["config.json"])
    assert config == CONFIG | {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16"}}


def test_an_adapter_keeps_its_names(local_root):
    files = {"adapter_config.json": b'{"peft_type": "LORA"}', "config.json": b'{"model_type": 1}'}
    make(f"{local_root}/lora", files | {"adapter_model.safetensors": model(1)["model.safetensors"]})
    tools.edit(f"{local_root}/lora", f"{local_root}/out/")
    assert set(contents(f"{local_root}/out")) == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }


def test_another_models_files_are_neither_lost_nor_mixed_in(local_root):
    source, out = f"{local_root}/hf", f"{local_root}/out/"
    make(source, model(1))
    make(out, old := {"config.json": b'{"model_type": "other"}', "added_tokens.json": b"{}"})
    with pytest.raises(errors.AlreadyExistsError, match="overwrite"):
        tools.convert(source, out)
    with pytest.raises(errors.FailedPreconditionError, match="added_tokens"):
        tools.convert(source, out, overwrite=True)
    assert contents(out.rstrip("/")) == old


def test_an_older_chat_template_is_not_left_beside_new_weights(local_root):
    make(source := f"{local_root}/hf", model(1))
    make(out := f"{local_root}/out", model(2) | {"chat_template.jinja": b"old"})
    with pytest.raises(errors.FailedPreconditionError, match="chat_template"):
        tools.copy_checkpoint(source, out)
    assert value_in(out) == 2


def test_a_copy_of_a_trainers_step_gets_its_state_last(local_root, memory_root):
    make(local_root, model(1) | {"trainer_state.json": b"{}" * 999, "optimizer.pt": b"0"})
    written = []
    with hooked(lambda step, path: step == "close" and written.append(path)) as view:
        tv.transfer.sync(local_root, view(memory_root), jobs=1)
    assert len(written) == 6 and written[-1].endswith("trainer_state.json")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_a_private_checkpoint_stays_private(tmp_path):
    tv.save_checkpoint(tmp_path / "from/m", {"w": np.ones(1)})
    for file in (tmp_path / "from").iterdir():
        file.chmod(0o600)
    tools.copy_checkpoint(tmp_path / "from/m", tmp_path / "to/m")
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "to").iterdir()} == {0o600}


@pytest.mark.parametrize("name", ["checkpoint-{}", "{}", "step_{:05}", "global_step{}"])
@pytest.mark.filterwarnings("ignore:.*unfinished")
def test_a_run_goes_by_number_and_passes_over_a_cut_step(tvfs, memory_root, name):  # noqa: F811
    for step in (8, 90, 100):
        make(f"{memory_root}/{name.format(step)}", model(step))
    cut = {"model.safetensors": model(0)["model.safetensors"][:200]}
    make(f"{memory_root}/{name.format(110)}", cut)
    with pytest.warns(UserWarning, match="unfinished"):
        assert tv.latest_checkpoint(memory_root) == f"{memory_root}/{name.format(100)}"
    with pytest.warns(UserWarning, match="unfinished"):
        assert value_in(memory_root) == 100
    tvfs("ckpt", "average", "--last", 2, memory_root, f"{memory_root}/mean/")
    assert value_in(f"{memory_root}/mean") == 95
    assert "config.json" in contents(f"{memory_root}/mean")
    assert (
        "3 checkpoints" in tvfs("ckpt", "average", "--last", 4, memory_root, "m", status=1).output
    )


def test_a_trainers_step_is_finished_by_its_state(root):
    make(f"{root}/checkpoint-1", model(1) | {"trainer_state.json": b"{}"})
    make(f"{root}/checkpoint-2", model(2))
    with pytest.warns(UserWarning, match="trainer_state.json"):
        assert tv.latest_checkpoint(root) == f"{root}/checkpoint-1"
    make(f"{root}/checkpoint-2", {"trainer_state.json": b"{}", "model.safetensors": b"damaged"})
    assert tv.latest_checkpoint(root) == f"{root}/checkpoint-2"


def test_a_trainers_first_step_is_unfinished_without_its_state(memory_root):
    files = model(1) | {"training_args.bin": b"arguments"}
    make(f"{memory_root}/run/checkpoint-1", files)
    with pytest.warns(UserWarning, match="trainer_state.json"):
        assert tv.latest_checkpoint(f"{memory_root}/run") is None
    # Neither Trainer.save_model nor a loop of one's own ever writes that state.
    make(f"{memory_root}/exports/epoch-1", files)
    make(f"{memory_root}/own/checkpoint-1", model(1) | {"optimizer.pt": b"moments"})
    assert value_in(f"{memory_root}/exports") == value_in(f"{memory_root}/own") == 1


def test_experiments_are_no_steps_and_two_series_are_no_run(local_root):
    for name in ("run1", "run2"):
        make(f"{local_root}/{name}", model(1))
    assert tv.latest_checkpoint(local_root) is None
    for name in ("epoch_3", "step_500"):
        make(f"{local_root}/{name}", model(1))
    with pytest.raises(errors.InvalidArgumentError, match="step_500, epoch_3"):
        tv.latest_checkpoint(local_root)


@pytest.mark.slow
def test_transformers_loads_what_the_tools_write(tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    original, source = transformers.GPT2LMHeadModel(config).eval(), tmp_path / "hf"
    original.save_pretrained(source)
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")])
    tokenizer.save_pretrained(source)

    def assert_loads(expected, **choices):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="auto", **choices)
        words = torch.arange(5)[None]
        assert loaded.dtype == expected.dtype
        assert torch.equal(loaded(words).logits, expected(words).logits)

    tools.copy_checkpoint(source, out := f"{tmp_path}/out/")
    assert_loads(original)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("aba") == [2, 0]
    tools.convert(source, f"{out}model.fp32.safetensors", max_shard_size=2000)
    assert_loads(original, variant="fp32")
    original.bfloat16()
    for limit in (1000, 2000, None):
        tools.convert(source, out, dtype="bfloat16", max_shard_size=limit, overwrite=True)
        assert_loads(original)
