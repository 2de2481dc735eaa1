"""Embeddings and reranking through real servers, against sentence-transformers."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.encoders import MAX_LENGTH, SHAPE, VOCAB_SIZE, write_encoder, write_modules
from support.server import Server

LONG = (Path(__file__).parents[2] / "LICENSE").read_text()
QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin has 3.5 million inhabitants.", "Ça va? 你好 🙂", "", "The cat SAT on the mat.", LONG[:350]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    embedder, ranker = tmp_path_factory.mktemp("embedder"), tmp_path_factory.mktemp("ranker")
    write_encoder(embedder)
    write_modules(embedder, {"pooling_mode_mean_tokens": True}, "Normalize")
    write_encoder(ranker, scores=True)
    return embedder, ranker


@pytest.fixture(scope="module")
def embedder(folders):
    with Server(folders[0], "--threads", 1) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def ranker(folders):
    with Server(folders[1], "--threads", 1, "--topology", "split") as server:
        yield server
        assert "Traceback" not in server.log()


def embed(server, input, **fields):
    reply = server.client.embeddings.create(model=server.model, input=input, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def scores(server, query, documents, **fields):
    status, reply = server.post("/v1/rerank", {"query": query, "documents": documents} | fields)
    assert status == 200, reply
    return [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]


def test_every_form_of_input_and_output_gives_the_same_bits(embedder):
    together = embed(embedder, TEXTS)
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        assert np.array_equal(
            np.concatenate(list(pool.map(lambda text: embed(embedder, text), TEXTS))), together
        )
    assert np.array_equal(embed(embedder, TEXTS, encoding_format="float"), together)
    ids = [embedder.post("/tokenize", {"prompt": text})[1]["tokens"] for text in TEXTS]
    assert np.array_equal(embed(embedder, ids), together)
    assert np.array_equal(embed(embedder, ids[0]), together[:1])
    assert not np.array_equal(
        embed(embedder, TEXTS[0], extra_body={"add_special_tokens": False}), together[:1]
    )
    usage = embedder.client.embeddings.create(model=embedder.model, input=TEXTS, user="me").usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))


def test_dimensions_keep_the_first_values_at_unit_length(embedder):
    first = embed(embedder, TEXTS)[:, :10]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(embedder, TEXTS, dimensions=10), expected, atol=1e-7)


def test_the_largest_request_is_batched_and_counted(embedder):
    before = embedder.metric("vllm:prompt_tokens_total")
    vectors = embed(embedder, ["a", "b"] * 1024)
    assert np.array_equal(vectors, np.tile(embed(embedder, ["a", "b"]), (1024, 1)))
    assert embedder.metric("vllm:prompt_tokens_total") - before == 3 * 2050
    assert embedder.metric("vllm:num_requests_running") == 0


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [[]]}, "input"),
        ({"input": [1, "a"]}, "input"),
        ({"input": [1.5]}, "input"),
        ({"input": [VOCAB_SIZE]}, "input"),
        ({"input": [[-1]]}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": [5] * (MAX_LENGTH + 1)}, "input"),
        ({"input": ["a", LONG]}, "input"),
        ({"dimensions": 0}, "dimensions"),
        ({"dimensions": SHAPE["hidden_size"] + 1}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"normalize": False}, "normalize"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_embedding_requests_name_their_field(embedder, fields, param):
    status, reply = embedder.post("/v1/embeddings", {"input": "a"} | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert f"`{param}" in reply["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": None}, "query"),
        ({"query": LONG, "documents": ["a"] * 2048}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"documents": [{"image": "a"}]}, "documents"),
        ({"documents": [LONG]}, "documents"),
        ({"top_n": -1}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_rerank_requests_name_their_field(ranker, fields, param):
    status, reply = ranker.post("/v1/rerank", {"query": "a", "documents": ["b"]} | fields)
    assert (status, reply["error"]["param"]) == (400, param)


def test_a_model_does_only_its_own_task(embedder, ranker):
    for server, path, body in [
        (embedder, "/v1/completions", {"prompt": "a"}),
        (embedder, "/v1/rerank", {"query": "a", "documents": ["b"]}),
        (ranker, "/v1/embeddings", {"input": "a"}),
    ]:
        status, reply = server.post(path, body)
        assert (status, reply["error"]["param"]) == (400, "model")


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_results_are_the_best_documents_in_order(ranker, path):
    texts = TEXTS[:4]
    best = sorted(zip(scores(ranker, QUERY, texts), range(4), strict=True), reverse=True)[:3]
    body = {"query": QUERY, "documents": [{"text": texts[0]}, *texts[1:]], "top_n": 3}
    results = [{"index": index, "relevance_score": score} for score, index in best]
    reply = ranker.post(path, body)[1]
    assert reply["results"] == [each | {"document": {"text": texts[each["index"]]}} for each in results]
    assert reply["usage"]["total_tokens"] > 4 * len(QUERY.split())
    assert ranker.post(path, body | {"return_documents": False})[1]["results"] == results


def test_a_score_is_the_cross_encoders_own_where_that_is_a_sigmoid(ranker, folders):
    texts = [TEXTS[0], TEXTS[3], LONG]
    expected = CrossEncoder(str(folders[1])).predict([(QUERY, text) for text in texts])
    np.testing.assert_allclose(scores(ranker, QUERY, texts, truncate_prompt_tokens=-1), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["router", "worker"])
def test_the_same_scores_come_after_a_crash(ranker, kind):
    body = {"query": QUERY, "documents": TEXTS[:2]}
    expected, pid = ranker.post("/rerank", body)[1]["results"], ranker.actor(kind)["pid"]
    os.kill(pid, signal.SIGKILL)
    ranker.wait_until(lambda: ranker.actor(kind)["pid"] not in (pid, None))
    assert ranker.wait_until(lambda: ranker.post("/rerank", body)[1].get("results")) == expected


def test_an_encoder_has_no_perplexity(folders, tmp_path):
    (text := tmp_path / "text").write_text(LONG)
    command = [sys.executable, "-P", "-m", "greenroom.cli", "eval", folders[0], "--text", text]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0 and "is an encoder" in done.stderr


def test_all_minilm_matches_sentence_transformers():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, LONG]
    with Server(name) as server:
        vectors = embed(server, texts, extra_body={"truncate_prompt_tokens": -1})
    np.testing.assert_allclose(vectors, SentenceTransformer(name).encode(texts), atol=2e-6)


def test_ms_marco_scores_are_the_sigmoid_of_sentence_transformers_logits():
    name, texts = "cross-encoder/ms-marco-MiniLM-L6-v2", [*TEXTS, LONG]
    with Server(name) as server:
        ours = np.array(scores(server, QUERY, texts, truncate_prompt_tokens=-1))
    expected = CrossEncoder(name).predict([(QUERY, text) for text in texts])
    np.testing.assert_allclose(np.log(ours / (1 - ours)), expected, atol=1e-4)
