import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from rollbeam.episodes.columns import unpacked


@given(st.lists(st.booleans(), max_size=40), st.integers(0, 40), st.integers(0, 40))
def test_any_slice_of_flags_unpacks_to_its_own_values(flags, start, stop):
    assert unpacked(pa.array(flags, pa.bool_())[start:stop]).tolist() == flags[start:stop]
