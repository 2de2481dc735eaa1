import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from greenroom.cli.hub import find_checkpoint
from greenroom.cli.main import main
from greenroom.cli.train_drafter.prompts import PromptReader
from greenroom.workers.training.work_folder import WorkFolder
from support.checkpoints import write_checkpoint

LINES = [
    line.strip() for line in (Path(__file__).parents[2] / "LICENSE").read_text().split("\n") if line.strip()
]
FLAGS = ["--threads", 1, "--max-tokens", 24, "--temperature", 0, "--epochs", 2.5, "--weight-cache", "off"]
# Given the name of a file and a count, the command dies halfway through writing it for that time.
KILLED = """
import os, signal, sys
from greenroom.cli.main import main
name, left = sys.argv.pop(1), int(sys.argv.pop(1))
def count_down(file):
    global left
    left -= name in os.readlink(f"/proc/self/fd/{file}")
    if not left:
        os.ftruncate(file, os.fstat(file).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = count_down
main()
"""


def write_prompts(path, lines):
    path.write_text("".join(json.dumps({"prompt": line[:30]}) + "\n" for line in lines))
    return path


def command(model, data, output, *flags):
    return list(map(str, ["train-drafter", model, "--data", data, "--output", output, *FLAGS, *flags]))


def train(model, data, output, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["greenroom", *command(model, data, output, *flags)])
        main()
    return json.loads((output / "report.json").read_text())


def weights(output):
    return (output / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("data") / "prompts.jsonl", LINES[:20])


@pytest.fixture(scope="module")
def finished(tiny, data, tmp_path_factory):
    train(tiny, data, output := tmp_path_factory.mktemp("finished"))
    return output


@pytest.fixture
def output(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "head")


def test_more_epochs_lower_the_held_out_loss_and_ask_the_model_nothing(tiny, tmp_path):
    data = write_prompts(tmp_path / "many.jsonl", LINES[:100])
    early, late = (train(tiny, data, tmp_path / "head", "--epochs", epochs) for epochs in (0.05, 2))
    assert late["held_out"]["loss"] < 0.95 * early["held_out"]["loss"]
    assert late["answers"] + late["held_out"]["answers"] == 100
    assert late["costs"]["answers"] == early["costs"]["answers"]


@pytest.mark.skipif(sys.platform != "linux", reason="the child finds a file's name in /proc")
def test_a_run_that_is_killed_in_each_stage_ends_with_the_same_weights(
    tiny, data, finished, tmp_path, capsys
):
    arguments = command(tiny, data, tmp_path, "--checkpoint-interval", 1e-9)
    for name, count in (("/states/", 8), ("checkpoint.npz", 4)):
        child = subprocess.run(
            [sys.executable, "-P", "-c", KILLED, name, str(count), *arguments], capture_output=True
        )
        assert child.returncode == -signal.SIGKILL, child.stderr
        with (tmp_path / "work/answers.jsonl").open("a") as log:
            log.write('{"key": "unfini')
    assert b"7 of 20 are there" in child.stdout
    assert weights(tmp_path) != weights(finished)  # a checkpoint has left a head
    train(tiny, data, tmp_path)
    assert "Training: 3 of" in capsys.readouterr().out
    assert weights(tmp_path) == weights(finished)


def test_reordered_prompts_change_nothing_and_new_ones_train_on(tiny, finished, output, tmp_path, capsys):
    train(tiny, write_prompts(tmp_path / "data", LINES[19::-1]), output)
    assert weights(output) == weights(finished)
    train(tiny, write_prompts(tmp_path / "data", LINES[2:24]), output)
    shown = capsys.readouterr().out
    assert "18 of 22 are there from an earlier run, and 2 to other prompts" in shown
    assert "keeps its weights" in shown and weights(output) != weights(finished)


@pytest.mark.parametrize("name", ["answers.jsonl", "checkpoint.npz", "states/*"])
def test_a_damaged_work_file_is_named_and_deleting_it_helps(tiny, data, finished, output, name):
    if name == "states/*":
        (output / "work/checkpoint.npz").unlink()
    damaged = min((output / "work").glob(name))
    damaged.write_bytes(damaged.read_bytes()[:50] + b"\n")
    with pytest.raises(SystemExit, match=f"{damaged} is damaged"):
        train(tiny, data, output)
    damaged.unlink()
    train(tiny, data, output)
    assert weights(output) == weights(finished)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--temperature", 1],
            "answers.jsonl was made with other settings: --temperature was 0.0, and is now 1.0",
        ),
        (["--seed", 1], "checkpoint.npz was made with other settings: --seed was 0"),
        (["--draft-vocab-size", 64], "--draft-vocab-size was 403"),
        (["--draft-vocab-size", 404], "more than the model's 403 tokens"),
        (["--backend", "transformers"], "transformers"),
        (["--sparse-attention", "quest"], "dense attention"),
        (["--max-model-len", 4], "fewer than two different prompts that fit"),
    ],
)
def test_flags_that_cannot_work_are_refused_and_spoil_nothing(tiny, data, finished, output, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(tiny, data, output, *flags)
    assert (output / "work/settings.json").read_text() == (finished / "work/settings.json").read_text()


def test_a_folder_that_is_not_this_runs_is_refused(tiny, data, output, tmp_path):
    write_checkpoint(other := tmp_path / "other")
    with pytest.raises(SystemExit, match="holds files that this command did not write"):
        train(tiny, data, other)
    with pytest.raises(SystemExit, match="the model's digest was"):
        train(other, data, output)
    with WorkFolder(busy := tmp_path / "busy").held("model"), pytest.raises(SystemExit, match="Another run"):
        train(tiny, data, busy)
    settings = output / "work/settings.json"
    settings.write_text(settings.read_text().replace('version": 1', 'version": 2'))
    with pytest.raises(SystemExit, match="the work files' version was 2, and is now 1"):
        train(tiny, data, output)


def test_each_form_of_a_line_is_rendered_as_transformers_renders_it(tiny, tmp_path):
    user = {"role": "user", "content": "Où?\u2028Here"}
    reply, system = {"role": "assistant", "content": "Yes"}, {"role": "system", "content": "Be brief"}
    text, shared = (
        user["content"],
        [{"from": "human", "value": user["content"]}, {"from": "gpt", "value": "Yes"}],
    )
    forms = [
        (text, [user]),
        ({"prompt": text, "id": 3}, [user]),
        ({"question": text, "system": "Be brief"}, [system, user]),
        ({"turns": [text, "And then?"]}, [user]),
        ({"instruction": "A", "input": "B", "output": "C"}, [user | {"content": "A\n\nB"}]),
        ({"messages": [system, user, reply | {"weight": 1}, user, reply]}, [system, user, reply, user]),
        ({"conversations": shared}, [user]),
        ([user, reply], [user]),
    ]
    lines = [json.dumps(record, ensure_ascii=False) for record, _ in forms]
    (path := tmp_path / "data").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    render = AutoTokenizer.from_pretrained(tiny).apply_chat_template
    expected = [render(messages, add_generation_prompt=True)["input_ids"] for _, messages in forms]
    assert PromptReader(find_checkpoint(str(tiny))).read(path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"\n \n", "has no prompts"),
        (b'{"prompt": "caf\xe9"}', "is not UTF-8"),
        (b'"a"\n\n{"prompt": "b",}', r"Line 3 of .* is not JSON: .* \(column 1[56]\)"),
        (b'[\n  {"prompt": "a"}\n]', "Line 1 of .* is not JSON"),
        (b'["a", "b"]', "Line 1 of .* is a list of something other than messages"),
        (b'{"title": "a"}', "Line 1 of .* has nothing under any of messages, "),
        (b'{"prompt": 7}', "`prompt` is neither text nor a list of messages"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "has nothing to answer"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "Line 1 of .*robot"),
        (b'{"messages": [{"role": "user"}]}', "Line 1 of .*content"),
        (b'{"prompt": "\\ud83d"}', "Line 1 of .*surrogates"),
        (b'"a"\n"a"', "fewer than two different prompts"),
    ],
)
def test_bad_data_is_refused_before_anything_is_written(tiny, tmp_path, content, message):
    if content:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        train(tiny, tmp_path / "data", tmp_path / "head")
    assert not (tmp_path / "head").exists()
