import pytest
from ceilings_rig import gateway, router


@pytest.mark.parametrize("counts", [{"both": 3}, {"prefill": 2, "decode": 3}])
def test_the_router_passes_on_every_token_that_is_counted(counts, caplog):
    rig = router.Rig(counts)
    rig.tokens = 0
    rig.place()
    rig.step(1)
    rig.step(router.STREAMS)
    assert rig.tokens == 8 + 2 * 3 * router.STREAMS
    assert not caplog.records  # such as for cache events out of order


def test_the_gateway_streams_whole_answers():
    rows = gateway.measure([2], 0.1)
    assert [row["Tokens/s"] / row["Requests/s"] for row in rows] == pytest.approx(gateway.ANSWERS)
