"""The examples for the Trainer and TRL, each against its plain form."""

import runpy
import sys

from torch.testing import assert_close

import ranks
from example_runs import forms
from test_trl import import_trl, logs, needs_trl
from zpp_train._base import config

NAMES = ["trainer", "trl_sft", "trl_dpo"]


def run_script(path, folder):
    """Its logs, which are printed with too few digits, and the bytes of its last step."""
    output = folder / path.parent.name / path.stem
    ranks.patch(sys, "argv", [str(path), "--steps=3", f"--output={output}"])
    trainer = runpy.run_path(str(path), run_name="__main__")["trainer"]
    return logs(trainer), getattr(trainer.optimizer, "traffic", None)


def run_all(folder):
    import_trl()
    ranks.patch(config, "_wire_format", lambda *_: "exact")
    return {name: [run_script(path, folder) for path in forms(name)] for name in NAMES}


@needs_trl
def test_each_example_gives_the_losses_of_its_plain_form(tmp_path):
    results = ranks.run(2, 2, run_all, tmp_path, backend="gloo")[0]
    for name, ((plain, no_traffic), (ours, traffic)) in results.items():
        assert no_traffic is None
        assert traffic.total_bytes > 0
        assert sum("loss" in log for log in plain) == 3
        assert_close(ours, plain, rtol=1e-4, atol=1e-5, msg=f"{name}: {{}}".format)
        assert (tmp_path / "examples" / name / "model.safetensors").exists()
