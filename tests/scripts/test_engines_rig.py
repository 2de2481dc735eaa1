from engines_rig.interference import at_equal_ttft
from engines_rig.turns import ideal_tokens


def test_an_ideal_cache_keeps_the_whole_blocks_of_what_was_an_input():
    assert ideal_tokens([40], answer=8) == 40
    assert ideal_tokens([40, 10], answer=8) == 40 + (58 - 32)
    assert ideal_tokens([40, 10], answer=9) == 40 + (59 - 48)


def test_at_equal_ttft_replicas_get_their_best_budget():
    def rows(**figures):
        return {name: {"TTFT mean, ms": ttft, "ITL p99, ms": itl} for name, (ttft, itl) in figures.items()}

    found = at_equal_ttft(rows(pd=(100, 30), large=(80, 900), medium=(100, 90), small=(120, 20)))
    assert "medium has the lowest p99 ITL: 90 ms against 30 ms" in found
    assert "no step budget" in at_equal_ttft(rows(pd=(100, 30), large=(101, 900)))
