import random

from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from support.checkpoints import VOCAB_SIZE
from support.engine import Engine
from support.server import Server
from support.serving import answer


def test_a_prompt_that_another_engine_computed_is_evicted_from_alike(tiny):
    prompt = random.Random(0).choices(range(3, VOCAB_SIZE), k=330)
    alone = Engine(tiny, threads=1, sparse_attention="rocketkv", sparse_budget=64)
    _, scores, _ = alone.generate(
        [Submit(0, prompt, SamplingParams(temperature=0, logprobs=2), max_tokens=12)]
    )[0]
    flags = ("--topology", "pd", "--disaggregate", "always", "--threads", 1, "--kv-cache-size", "16MB")
    with Server(tiny, *flags, "--sparse-attention", "rocketkv", "--sparse-budget", 64) as server:
        server.wait_engines(2)
        [choice] = answer(server, prompt=prompt, temperature=0)
        assert choice["logprobs"]["token_logprobs"] == [score.logprob for score in scores]
        assert server.metric("greenroom:transferred_tokens_total") == 256
        assert "rocketkv is lossy" in server.log() and "/rocketkv-64" in server.log()
