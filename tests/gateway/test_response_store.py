import pytest

from greenroom.gateway.openai.requests import ChatMessage
from greenroom.gateway.responses.store import ResponseStore
from greenroom.spec.errors import RequestError


def put(store, tenant, id, previous=None, text=None):
    turn = [ChatMessage(role="user", content=text or id)]
    store.put(tenant, {"id": id, "previous_response_id": previous}, turn)


def held(store, tenant, ids):
    def is_held(id):
        try:
            return bool(store.get(tenant, id))
        except RequestError:
            return False

    return list(filter(is_held, ids))


def test_a_conversation_is_the_turns_of_its_own_branch():
    store = ResponseStore()
    for id, previous in (("a", None), ("b", "a"), ("c", "a"), ("d", "c")):
        put(store, "t", id, previous)
    assert [message.content for message in store.conversation("t", "d")] == ["a", "c", "d"]


def test_a_long_conversation_takes_memory_in_proportion():
    store = ResponseStore(max_bytes=200 * 1500)
    for turn in range(200):
        put(store, "t", str(turn), str(turn - 1) if turn else None, "x" * 1000)
    assert len(store.conversation("t", "199")) == 200


def test_a_conversation_in_use_keeps_its_first_turn():
    store = ResponseStore(max_responses=3)
    for id, previous in (("a", None), ("x", None), ("b", "a"), ("c", "b")):
        put(store, "t", id, previous)
    assert held(store, "t", "abcx") == ["a", "b", "c"]
    put(store, "t", "y")
    assert held(store, "t", "abcy") == ["a", "b", "y"]


def test_deleting_frees_room_and_ends_the_conversations_that_follow():
    store = ResponseStore(max_responses=2)
    put(store, "t", "a")
    put(store, "t", "b", "a")
    store.delete("t", "a")
    put(store, "t", "c")
    assert held(store, "t", "abc") == ["b", "c"]
    with pytest.raises(RequestError, match="follows 'a', which is no longer stored"):
        store.conversation("t", "b")


@pytest.mark.parametrize("limit", [{"max_bytes": 6 * 1400}, {"max_responses": 6}])
def test_a_busy_tenant_evicts_only_its_own(limit):
    store = ResponseStore(**limit)
    for tenant, ids in (("quiet", "ab"), ("busy", "cdefghijklmn")):
        for id in ids:
            put(store, tenant, id, text="x" * 1000)
    assert held(store, "quiet", "abn") == ["a", "b"]
    assert held(store, "busy", "abcdefghijklmn") == list("klmn")


def test_a_conversation_may_not_outgrow_a_body():
    store = ResponseStore()
    put(store, "t", "a", text="x" * (9 << 20))
    put(store, "t", "b", "a", text="x" * (9 << 20))
    with pytest.raises(RequestError, match="conversation of more than"):
        store.conversation("t", "b")
