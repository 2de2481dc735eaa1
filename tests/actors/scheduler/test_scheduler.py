"""The real scheduler and runner, over an invented model."""

import random

import pytest

from support.invented import PLAIN, STATE, STOP, WINDOWS, Rig, each_kind_of_cache, next_token, plain_run


@pytest.mark.parametrize("seed", range(300))
@pytest.mark.parametrize(("steps_in_flight", "stages"), [(1, 1), (2, 1), (1, 3)])
def test_any_traffic_gives_the_plain_answers_and_leaks_nothing(seed, steps_in_flight, stages):
    rng = random.Random(seed)
    rig = Rig(
        num_blocks=rng.choice([15, 20, 40, 200]),
        steps_in_flight=steps_in_flight,
        stages=stages,
        tails=[PLAIN, WINDOWS, STATE][seed % 3],
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([1, 3, 7, 16, 64]),
        enable_prefix_caching=rng.random() < 0.85,
    )
    stems = [rng.choices(range(23), k=30) for _ in range(2)]
    aborted = set()

    def disturb():
        if rng.random() < 0.3 and len(rig.submits) < 20:
            prompt = rng.choice(stems)[: rng.randint(1, 30)] + rng.choices(
                range(23), k=rng.choice([0, 0, 5, 10])
            )
            scores = {"logprobs": 0, "prompt_logprobs": 0} if rng.random() < 0.2 else {}
            stops = (STOP,) * rng.randint(0, 1)
            rig.submit(
                prompt,
                rng.randint(0, 20),
                rng.randint(0, 2),
                rng.random() < 0.2,
                stop_token_ids=stops,
                **scores,
            )
        if rig.submits and rng.random() < 0.15:
            id, action = rng.choice(list(rig.submits)), rng.choice(["abort", "hold", "resume", "resume"])
            rig.scheduler.control(id, action)
            aborted.update([id] * (action == "abort"))

    def guess(id):
        truth = plain_run(rig.submits[id])[len(rig.tokens[id]) :]
        return truth[: rng.randint(0, 9)] + rng.choices(range(23), k=rng.randint(0, 3))

    for _ in range(120):
        disturb()
        drafts = {id: guess(id) for id in rig.submits if seed % 2 and rng.random() < 0.5}
        rig.step(drafts, meanwhile=disturb, worker_is_early=lambda: rng.random() < 0.3)
    for id in rig.submits:
        rig.scheduler.control(id, "resume")
    rig.run()

    assert set(rig.submits) - aborted <= set(rig.finished)
    for id in rig.finished:
        submit = rig.submits[id]
        assert rig.tokens[id] == plain_run(submit)
        assert rig.cached[id] < len(submit.token_ids)
        if submit.sampling.prompt_logprobs is not None:
            assert rig.scored[id] == list(range(len(submit.token_ids) - 1 + len(rig.tokens[id])))
    stats = rig.scheduler.take_stats()
    assert (stats.num_running, stats.num_waiting, rig.scheduler.pool.num_used) == (0, 0, 0)


@pytest.mark.parametrize(("streams", "stages"), [(8, 2), (7, 3), (4, 4)])
def test_a_pipeline_has_a_micro_batch_in_every_stage_and_starves_no_stream(streams, stages):
    rig = Rig(stages=stages)
    for id in range(streams):
        rig.submit([id] * 3, max_tokens=100)
    for _ in range(30 * stages):
        rig.step()
    assert len(rig.results) == stages - 1  # and one was just confirmed
    assert max(len(step.spans) for step in rig.steps[1:]) == -(-streams // stages)
    assert min(map(len, rig.tokens.values())) >= 29


def test_a_long_prompts_chunks_follow_each_other_through_a_pipeline():
    rig = Rig(stages=3, max_num_batched_tokens=8)
    rig.submit(range(20))
    rig.step()
    assert [step.spans[0][1:3] for step in rig.steps] == [(0, 8), (8, 8), (16, 4)]


@pytest.mark.parametrize("budget", [5, 16, 256])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
@each_kind_of_cache
def test_requests_that_arrive_together_compute_their_prefix_once(budget, steps_in_flight, tails):
    rig = Rig(steps_in_flight=steps_in_flight, tails=tails, max_num_batched_tokens=budget)
    ids = [rig.submit([*range(40), own], max_tokens=1) for own in range(4)]
    rig.run()
    assert rig.model.rows_computed == 40 + 4
    assert [rig.cached[id] for id in ids] == [0, 40, 40, 40]


def test_an_overtaken_prompt_adopts_what_the_other_computed():
    rig = Rig(max_num_batched_tokens=8)
    rig.submit([*range(40), 1], max_tokens=1, priority=1)
    rig.step()
    rig.submit([*range(40), 2], max_tokens=1, priority=0)
    rig.run()
    assert rig.finished == [1, 0]
    assert rig.model.rows_computed == 40 + 2


def test_a_long_prompt_never_stalls_a_stream_even_of_lower_priority():
    rig = Rig(max_num_batched_tokens=8)
    stream = rig.submit([1, 2], max_tokens=50, priority=5)
    rig.step()
    prompt = rig.submit(range(70))
    for steps in range(1, 11):
        rig.step()
        assert len(rig.tokens[stream]) == 1 + steps
    assert len(rig.tokens[prompt]) == 1


@pytest.mark.parametrize("limit", [{"max_num_seqs": 1}, {"num_blocks": 8}], ids=["slots", "blocks"])
@pytest.mark.parametrize(("priority", "order"), [(-1, [1, 0]), (0, [0, 1])])
def test_only_a_higher_priority_displaces_a_running_sequence(limit, priority, order):
    rig = Rig(**limit)
    rig.submit(range(20), max_tokens=10)
    rig.step()
    rig.submit(range(1, 21), max_tokens=2, priority=priority)
    rig.run()
    assert rig.finished == order
    assert rig.scheduler.take_stats().preemptions == (priority < 0)


def test_a_higher_priority_gets_in_when_streams_use_the_whole_budget():
    rig = Rig(max_num_batched_tokens=2)
    for first in range(2):
        rig.submit([first], max_tokens=30)
    rig.step()
    urgent = rig.submit([7, 8], max_tokens=1, priority=-1)
    rig.run()
    assert rig.finished[0] == urgent


def test_a_held_sequence_frees_its_blocks_and_resumes_from_the_cache():
    rig = Rig()
    id = rig.submit(range(16), max_tokens=5)
    rig.step(meanwhile=lambda: rig.scheduler.control(id, "hold"))
    assert not rig.step() and rig.scheduler.pool.num_used == 0
    rig.scheduler.control(id, "resume")
    rig.run()
    assert rig.tokens[id] == plain_run(rig.submits[id])
    assert rig.model.rows_computed == 16 + 4


def test_right_guesses_save_steps_and_are_counted():
    rig = Rig()
    id = rig.submit(range(6), max_tokens=9)
    rig.step()
    rig.step({id: [*plain_run(rig.submits[id])[1:6], 99]})
    stats = rig.scheduler.take_stats()
    assert (len(rig.tokens[id]), stats.steps, stats.draft_tokens, stats.accepted_tokens) == (7, 2, 6, 5)


def test_overlapped_steps_compute_nothing_twice_and_publish_what_they_generate():
    rig = Rig(steps_in_flight=2)
    first = rig.submit(range(6), max_tokens=11)
    rig.run()
    assert (rig.model.rows_computed, len(rig.steps), rig.overlapped) == (6 + 10, 11, 10)
    second = rig.submit([*range(6), *rig.tokens[first]])
    rig.run()
    assert rig.cached[second] == 16


def test_a_stop_token_wastes_the_one_row_that_was_queued_behind_it():
    rig = Rig(steps_in_flight=2)
    id = rig.submit(range(6), max_tokens=50, stop_token_ids=(next_token(range(6)),))
    rig.run()
    assert (len(rig.tokens[id]), rig.model.rows_computed, rig.scheduler.pool.num_used) == (1, 6 + 1, 0)


@pytest.mark.parametrize(("others", "drafts"), [(0, 3), (11, 3), (12, 0)])
def test_a_draft_follows_a_step_in_flight_if_it_is_worth_the_gap_behind_it(others, drafts):
    rig = Rig(steps_in_flight=2)
    id, *_ = [rig.submit(range(own, own + 3), max_tokens=9) for own in range(1 + others)]
    rig.step()
    rig.step({id: plain_run(rig.submits[id])[1:5]})  # the step in flight gives the first of these
    assert [len(draft) for draft in rig.steps[2].drafts.values()] == [drafts] * bool(drafts)
    assert rig.scheduler.busy == bool(drafts)
    rig.step()
    assert len(rig.tokens[id]) == 3 + drafts
