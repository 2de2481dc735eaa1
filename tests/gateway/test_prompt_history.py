from greenroom.gateway.sessions.history import PromptHistory, Remembered

PROMPT = Remembered("id", "model", b"", b"x" * 1000, 0.0)


def put(history, tenant, names):
    for name in names:
        history.put(tenant, ("key", name), PROMPT)


def held(history, tenant, names):
    return "".join(name for name in names if history.find(tenant, ("key", name)))


def test_the_fullest_tenant_loses_its_least_recently_used():
    history = PromptHistory(4 * PROMPT.size)
    put(history, "quiet", "ab")
    put(history, "busy", "cdef")
    assert held(history, "busy", "e") == "e"
    put(history, "busy", "g")
    assert (held(history, "quiet", "abcdefg"), held(history, "busy", "abcdefg")) == ("ab", "eg")


def test_what_is_replaced_or_forgotten_takes_no_room():
    history = PromptHistory(2 * PROMPT.size)
    put(history, "t", "abbbb")
    history.forget("t", ("key", "b"))
    put(history, "t", "c")
    assert held(history, "t", "abc") == "ac"


def test_a_key_cannot_pass_for_a_response():
    history = PromptHistory()
    put(history, "t", "a")
    assert history.find("t", ("response", "a")) is None
