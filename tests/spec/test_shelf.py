from hypothesis import given
from hypothesis import strategies as st

from greenroom.spec.shelf import Shelf

TENANTS, KEYS = "abc", range(6)
STEPS = st.tuples(
    st.sampled_from(["put", "put", "put", "renew", "drop"]),
    st.sampled_from(TENANTS),
    st.sampled_from(KEYS),
    st.integers(0, 40),
)


@given(st.lists(STEPS, max_size=60), st.integers(1, 8))
def test_it_keeps_its_bounds_and_evicts_only_the_oldest_of_a_tenant_that_has_the_most(steps, most):
    def size(*tenants):
        return sum(size for tenant in tenants for *_, size in expected[tenant].values())

    dropped, expected = [], {tenant: {} for tenant in TENANTS}
    shelf = Shelf(most_bytes=100, most_items=most, on_drop=dropped.append)
    for action, tenant, key, new_size in steps:
        earlier = expected[tenant].pop(key, None)
        if action == "put":
            expected[tenant][key] = item = tenant, key, new_size
            shelf.put(tenant, key, item, new_size)
        elif action == "drop":
            shelf.drop(tenant, key)
        else:
            shelf.renew(tenant, [key])
            expected[tenant] |= {key: earlier} if earlier else {}
        if earlier and action != "renew":
            assert dropped.pop(0) == earlier
        while dropped:
            loser, lost, _ = dropped.pop(0)
            counts = {name: len(items) for name, items in expected.items()}
            if size(*TENANTS) > 100:
                assert size(loser) == max(map(size, TENANTS))
            else:
                assert sum(counts.values()) > most and counts[loser] == max(counts.values())
            assert lost == next(iter(expected[loser]))
            del expected[loser][lost]
        assert size(*TENANTS) <= 100 and sum(map(len, expected.values())) <= most
        assert set(shelf.tenants) == {name for name, items in expected.items() if items}
        for name, items in expected.items():
            assert list(shelf.items_of(name)) == list(items.values())
            assert [shelf.get(name, each) for each in KEYS] == list(map(items.get, KEYS))


def test_a_busy_tenant_pushes_out_only_its_own():
    dropped = []
    shelf = Shelf(most_items=4, on_drop=dropped.append)
    shelf.put("quiet", 0, "kept")
    for number in range(10):
        shelf.put("busy", number, number)
    assert shelf.get("quiet", 0) == "kept" and dropped == list(range(7))


def test_an_item_goes_before_those_that_it_needs():
    shelf = Shelf(most_items=2)
    for key, needs in (("a", ""), ("x", ""), ("b", "a"), ("c", "ba")):
        shelf.put("t", key, key, needs=needs)
    assert list(shelf.items_of("t")) == ["b", "a"]


def test_stale_items_go_up_to_each_tenants_first_fresh_one():
    shelf = Shelf()
    for tenant, ages in (("a", [9, 8, 1, 7]), ("b", [9])):
        for age in ages:
            shelf.put(tenant, age, age)
    shelf.drop_oldest(lambda age: age > 5)
    assert (list(shelf.items_of("a")), shelf.tenants) == ([1, 7], ["a"])
