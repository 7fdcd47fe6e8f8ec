"""Two CPU processes under torchrun get what one gets."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from made_up import write_dataset

import hime_core as hime
from hime_core.evaluation.runner import read_answers


def test_two_processes_fit_tune_and_evaluate_as_one_does(cli, tiny_folder, detector_folder, tmp_path):
    (tmp_path / "photos").mkdir()
    write_dataset(tmp_path / "photos", seed=5, count=13)

    def command(name):
        models = ["--model", tiny_folder, "--detector", detector_folder]
        return ["tune", tmp_path / "photos", "--out", tmp_path / name, *models, "--finalists", 1, "--json"]

    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "-m", "hime_ui"]
    printed = subprocess.check_output(list(map(str, launcher + command("two"))), cwd=Path(__file__).parents[2])
    together, alone = json.loads(printed), json.loads(cli(*command("one")))
    assert together | {"profile": ""} == alone | {"profile": ""}

    two, one = (hime.Profile.load(tmp_path / name) for name in ("two", "one"))
    np.testing.assert_allclose(two.his, one.his, rtol=1e-2)
    for name, subspace in one.subspaces.items():
        torch.testing.assert_close(two.subspaces[name].values, subspace.values, atol=1e-4, rtol=1e-3)
    runs = [sorted(map(read_answers, (tmp_path / f"{name}.work").glob("chair-*")), key=str) for name in ("two", "one")]
    assert runs[0] == runs[1]
    for answers in (tmp_path / "two.work").glob("chair-*/answers.jsonl"):
        assert len(answers.read_text().splitlines()) == 2 * 4
