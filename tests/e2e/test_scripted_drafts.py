"""Every acceptance length, forced by a drafter that knows the answers, gives the plain answer's bits."""

import json

import pytest

from greenroom.spec.options import MOST_DRAFT_TOKENS
from support.files import write_whole
from support.gauges import load
from support.scripted_drafter import SCRIPT, ScriptedDrafter
from support.server import Server, wait_until
from support.serving import answer
from support.stand_ins import with_actors

SIZES = ("--threads", 1, "--kv-cache-size", "32MB")
LENGTH = 60  # tokens, so that drafts cross several edges of blocks
SAMPLED = {"temperature": 0.9, "max_tokens": LENGTH}
PENALISED = SAMPLED | {"seed": 6, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "top_p": 0.9, "n": 3}
# The first forces no token, so all drafts are the script's. In the second the grammar's own take turns.
PATTERNS = [r"[a-m ]{300}", r"([a-z]{9} the licence ){9}"]


def ask(server, fields):
    return answer(server, return_token_ids=True, **fields)


@pytest.fixture(scope="module")
def cases(tiny):
    """Each is a request, its plain answer, and the tokens to draft from, which go on past a stop."""
    with Server(tiny, "--speculative", "off", *SIZES) as server:
        requests = {"greedy": SAMPLED | {"temperature": 0}, "sampled": SAMPLED, "penalised": PENALISED}
        for name, pattern in zip(["grammar", "forcing grammar"], PATTERNS, strict=True):
            requests[name] = SAMPLED | {"structured_outputs": {"regex": pattern}, "ignore_eos": False}
        found = {name: (fields, plain := ask(server, fields), plain) for name, fields in requests.items()}
        tokens, pieces = found["sampled"][1][0]["token_ids"], found["grammar"][1][0]["logprobs"]["tokens"]
        stop_token = next(token for at, token in enumerate(tokens) if at > 30 and token not in tokens[:at])
        stops = {
            "stop token": ("sampled", {"stop_token_ids": [stop_token]}),
            "stop string": ("grammar", {"stop": ["".join(pieces[30:36]) + pieces[36][0]]}),
        }
        for name, (base, stop) in stops.items():
            fields, whole, _ = found[base]
            found[name] = (fields | stop, plain := ask(server, fields | stop), whole)
            assert plain[0]["finish_reason"] == "stop" and len(plain[0]["token_ids"]) > MOST_DRAFT_TOKENS
        return found


@pytest.fixture(scope="module")
def scripted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    env = with_actors(folder, drafter=ScriptedDrafter) | {SCRIPT: str(folder / "script.json")}
    with Server(tiny, *SIZES, env=env) as server:
        yield server, folder / "script.json"
        assert "Traceback" not in server.log()


def accepted_by_position(server):
    prefix = "greenroom:guesses_accepted_total{"
    lines = [line for line in server.get("/metrics")[1].splitlines() if line.startswith(prefix)]
    counts = {
        int(line.split('position="')[1].split('"')[0]): line.split()[-1]
        for line in lines
        if '"script"' in line
    }
    return [float(counts.get(position, 0)) for position in range(MOST_DRAFT_TOKENS)]


@pytest.mark.parametrize("right", range(MOST_DRAFT_TOKENS + 1))
def test_every_acceptance_length_gives_the_plain_answer(scripted, cases, right):
    server, script = scripted
    wait_until(lambda: load(server) == (0, 0))  # an engine goes on past a stop string until it hears of it
    for name, (fields, plain, whole) in cases.items():
        answers = [choice["token_ids"] for choice in whole]
        write_whole(script, json.dumps({"answers": answers, "right": right}))
        before = accepted_by_position(server)
        assert ask(server, fields) == plain, name
        if name != "forcing grammar":
            reached = [now > then for now, then in zip(accepted_by_position(server), before, strict=True)]
            assert reached == [position < right for position in range(MOST_DRAFT_TOKENS)], name
