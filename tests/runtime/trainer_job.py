"""A very small Trainer job. As a program it is one rank of two: RUN OUTPUT_DIR FAILING_RANK."""

import sys

import torch
import transformers

import tensorvfs as tv


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x, labels):
        y = self.linear(torch.nn.functional.dropout(x, 0.5, self.training))
        return {"loss": (y - labels).square().mean(), "y": y}


class Hooks(transformers.TrainerCallback):
    """Calls ``on_save=function``, and so on, with the arguments, the state and the control."""

    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, name, lambda *arguments, hook=hook, **_: hook(*arguments) and None)


def trainer(output, *callbacks, steps=4, best=None, **options):
    """Return a Trainer that saves each step. With ``best``, that step has the best score."""
    transformers.set_seed(0)
    data = [{"x": x, "labels": x.flip(0)} for x in torch.randn(20, 4)]
    if best:
        options |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    options = {"max_steps": steps, "save_steps": 1, "lr_scheduler_type": "constant"} | options
    arguments = transformers.TrainingArguments(
        str(output), per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, **options
    )
    made = transformers.Trainer(
        Model(),
        arguments,
        train_dataset=data,
        eval_dataset=data[:2],
        compute_metrics=lambda _: {"score": -abs(made.state.global_step - best)},
        callbacks=list(callbacks),
    )
    return made


def weights(trainer):
    return [each.tolist() for each in trainer.model.state_dict().values()]


def main(run, output, failing):
    """Train to step 4 in one go and in two, and then once more where one rank cannot upload."""

    def train(name, steps, folder):
        checkpoints = tv.runtime.huggingface.Checkpoints(folder)
        job = trainer(f"{output}/{name}", checkpoints, steps=steps, save_total_limit=2)
        job.train(resume_from_checkpoint=checkpoints.latest())
        return weights(job)

    whole = train("whole", 4, f"{run}/whole")
    train("first", 2, f"{run}/resumed")
    assert train("second", 4, f"{run}/resumed") == whole

    layers = ["read_only"] if torch.distributed.get_rank() == int(failing) else []
    tv.register_filesystem("uneven", tv.layered(run, *layers))
    try:
        train("failed", 1, "uneven://failed")
    except tv.errors.OpError as error:
        print(f"\n{type(error).__name__}: {error}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
