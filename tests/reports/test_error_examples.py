import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from anchordet.reports import error_examples


@given(st.lists(st.tuples(st.integers(-1, 1), st.integers(0, 9), st.integers(1, 5)), max_size=20))
def test_selected_ranges_cover_every_step_without_redundancy(ranges):
    group, start, length = np.array(ranges, np.int64).reshape(-1, 3).T

    def get_steps(indices):
        return {(group[i], step) for i in indices for step in range(start[i], start[i] + length[i])}

    selected = set(error_examples.cover_steps(group, start, start + length))
    assert get_steps(selected) == get_steps(range(len(ranges)))
    assert all(get_steps(selected - {index}) != get_steps(selected) for index in selected)
