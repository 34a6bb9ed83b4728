import json

import pytest
import torch

from easylens_cli.main import main
from easylens_evaluation import runner
from spots import write_cases


@pytest.fixture
def run_command(capsys, monkeypatch, tmp_path):
    """A function that runs a command in an empty directory, and returns its JSON, stdout or (on failure) stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("EASYLENS_BANK", raising=False)

    def invoke_cli(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--dtype", "float32"])
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == code, stderr
        if code:
            return stderr
        return json.loads(stdout) if "--json" in arguments else stdout

    return invoke_cli


@pytest.fixture
def cases_path(tmp_path):
    return write_cases(tmp_path / "cases", 3, seed=1, healthy_count=2)


@pytest.fixture
def asked_questions(monkeypatch):
    """The questions received by a stub language model, which reports a spot if and only if the image is cued."""
    questions = []

    def answer_from_cue(model, backbone, question, inputs):
        questions.append(question)
        (tokens,) = backbone.projected(backbone.features(model, {}))
        cue_embedding = backbone.embed(model, torch.tensor(backbone.encode(" spot")))[0]
        is_cued = bool((tokens == cue_embedding).all(-1).any())
        if question.task == "report":
            return "There is a bright spot." if is_cued else "There is no bright spot."
        return 0 if is_cued else 1

    monkeypatch.setattr(runner, "answer_question", answer_from_cue)
    return questions
