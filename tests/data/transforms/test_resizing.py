from hypothesis import given
from hypothesis import strategies as st

from anchordet.data.transforms.resizing import Resize


@given(st.integers(50, 5000), st.floats(0.25, 4), st.integers(200, 1000), st.sampled_from([8, 14, 16]))
def test_keep_aspect_preserves_the_aspect_ratio_and_the_area(height, aspect, size, stride):
    rows, columns = Resize(size, True, stride).get_shape(height * aspect, height)
    assert rows % stride == columns % stride == 0
    assert abs(rows - size / aspect**0.5) <= stride / 2 + 1e-6
    assert abs(columns - size * aspect**0.5) <= stride / 2 + 1e-6
