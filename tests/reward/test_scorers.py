from hypothesis import given
from hypothesis import strategies as st

from reward.scorers import gsm8k


@given(
    st.text(),
    st.integers(-(10**9), 10**9),
    st.sampled_from(["{}", "{:,}", "${:,}", "{}.", "{}.00", "**{}**", "{} apples"]),
)
def test_gsm8k_reads_the_last_marked_number_however_it_is_written(reasoning, number, form):
    response = f"{reasoning}\n#### {form.format(number)}"
    assert (gsm8k.compute_score(response, str(number)), gsm8k.compute_score(response, number + 1)) == (1, 0)
