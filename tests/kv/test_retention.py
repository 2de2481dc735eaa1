import random
from collections import OrderedDict

import pytest

from greenroom.kv.retention import MAX_SESSIONS, Retention


def tracked(quota):
    kept = set()

    def retain(new, released):
        assert kept.isdisjoint(new) and kept.issuperset(released)
        kept.update(new)
        kept.difference_update(released)

    return Retention(quota, retain), kept


@pytest.mark.parametrize("seed", range(30))
def test_what_is_kept_is_each_tenants_latest_live_sessions_within_its_quota(seed):
    rng = random.Random(seed)
    quota = rng.choice([0, 3, 8, 100])
    (retention, kept), model = tracked(quota), {"a": OrderedDict(), "b": OrderedDict()}

    def keys_of(sessions):
        return {key for chain, _ in sessions.values() for key in chain}

    for now in range(200):
        retention.expire(now)
        for sessions in model.values():
            for name in [name for name, (_, until) in sessions.items() if until <= now]:
                del sessions[name]
        tenant, name, path = (
            rng.choice("ab"),
            rng.randrange(5),
            "".join(rng.choices("xy", k=rng.randint(0, 6))),
        )
        chain, until = [tenant + path[: end + 1] for end in range(len(path))], now + rng.choice([1, 5, 50])
        retention.keep(tenant, name, chain, until)
        model[tenant].pop(name, None)
        model[tenant][name] = (chain[:quota], until)
        while len(keys_of(model[tenant])) > quota:
            model[tenant].popitem(last=False)
        assert kept == keys_of(model["a"]) | keys_of(model["b"])


def test_sessions_that_take_no_quota_are_bounded_too():
    retention, kept = tracked(100)
    retention.keep("a", "first", [b"own"], 9)
    for name in range(MAX_SESSIONS):
        retention.keep("a", name, [b"shared"], 9)
    assert kept == {b"shared"}
