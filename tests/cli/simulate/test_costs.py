import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from greenroom.cli.simulate.costs import ESTIMATES, Shape, StepCosts, along, as_toml, load_costs
from greenroom.cli.simulate.regression import Timing, _nonnegative, fit_steps, held_out_errors
from greenroom.spec.errors import SetupError

TEXT = ESTIMATES["llama-8b-h100"].read_text()


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20), st.integers(0, 1))))
def test_a_shape_counts_what_each_row_attends_to(spans):
    shape = Shape.of((0, *span) for span in spans)
    seen = [position + 1 for start, count, _ in spans for position in range(start, start + count)]
    assert (shape.rows, shape.attention_pairs) == (len(seen), sum(seen))


def test_a_curve_is_straight_between_its_points_and_beyond():
    curve = ((2, 1.0), (4, 1.0), (8, 3.0))
    assert [along(curve, count) for count in (0, 1, 2, 3, 6, 8, 12)] == [0, 0.5, 1, 1, 2, 3, 5]


@pytest.mark.parametrize(
    "rows_s", [lambda rows: max(8, rows), lambda rows: 8 * rows**0.6], ids=["roof", "concave"]
)
def test_the_fit_finds_the_costs_behind_noisy_timings(rows_s):
    generator = random.Random(0)

    def truth(shape):
        return 1e-3 * (rows_s(shape.rows) + 0.3 * shape.output_rows) + 1e-6 * shape.attention_pairs

    def shape():
        streams = [(0, generator.randrange(500), 1, 1) for _ in range(round(2 ** generator.uniform(0, 6)))]
        prompt = (0, generator.randrange(2000), round(2 ** generator.uniform(0, 8)), 0)
        return Shape.of(streams + [prompt] * generator.randrange(2))

    timings = [
        Timing(each, truth(each) * generator.uniform(0.9, 1.1)) for each in (shape() for _ in range(500))
    ]
    costs, errors = fit_steps(timings), held_out_errors(timings)
    assert all(
        math.isclose(costs.seconds(each), truth(each), rel_tol=0.05) for each in (shape() for _ in range(99))
    )
    assert 0.04 < errors.median < 0.06 and abs(errors.total) < 0.01  # which is the noise


@given(st.integers(0, 10**6))
def test_no_other_nonnegative_weights_fit_better(seed):
    generator = np.random.default_rng(seed)
    terms, targets = generator.random((12, 6)), generator.normal(1, 1, 12)
    terms[:, 4], terms[:, 5] = terms[:, 0], 0
    weights = _nonnegative(terms, targets)
    gains = terms.T @ (targets - terms @ weights)
    assert (weights >= 0).all() and (gains < 1e-7).all() and (abs(gains * weights) < 1e-7).all()


@pytest.mark.parametrize("name", ESTIMATES)
def test_shipped_costs_are_labelled_and_survive_writing(name, tmp_path):
    costs = load_costs(name)
    assert costs.source == "estimate"
    costs = replace(
        costs,
        description='C:\\new "é"\n😀',
        crowded_step=StepCosts(((1, 1e-5), (2, 1.0))),
        engine=replace(costs.engine, per_machine=2),
    )
    (path := tmp_path / "costs.toml").write_text(as_toml(costs), encoding="utf-16")
    assert load_costs(str(path)) == costs


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "version 2 is not one"),
        ("block_size", "blok_size", "Did you mean 'block_size'"),
        ("[transfer]", "[transfers]", "Did you mean 'transfer'"),
        ("step_tokens = 2048", "", "missing required field `step_tokens`"),
        ("5.2e-8", "nan", "context_token_s"),
        ("5.2e-8", "-1.0", "context_token_s"),
        ("[2048, 0.0482]", "[2048, 0.001]", "seconds may not fall"),
        ("[2048, 0.0482]", "[236, 0.0482]", "Rows must rise"),
        ("[1, 0.00556], ", "", "Start with a step of one row"),
        ("[transfer]", "[crowded_step]\nrows = [[1, 1], [2, 2]]\n[transfer]", "does nothing"),
        ("= 25e9", "= 25 GB", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_cost_file_is_named(tmp_path, old, new, cause):
    (path := tmp_path / "costs.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(SetupError, match=cause):
        load_costs(str(path))
