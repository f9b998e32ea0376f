"""What a filter means is held against Wireshark in tests/wireshark. These are its errors and its limits."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyology_scapy.analysis.dissection import Dissection
from flyology_scapy.analysis.filters import DisplayFilter, FilterError
from tests.wireshark import inputs


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    (batch,) = Dissection(
        inputs.write(tmp_path_factory.mktemp("filters") / "a.pcapng", inputs.apart(inputs.awkward()))
    )
    return batch


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("frame.number > 1 and ", "flyology.sequnce == 1", "did you mean flyology.sequence?"),
        ("", "tcp.port == 1", "is not a field"),
        ("flyology.kind == ", "Helo", "did you mean Hello?"),
        ("flyology.kind == ", "256", "at most 255"),
        ("flyology.upgrade == ", "18446744073709551616", "at most 18446744073709551615"),
        ("flyology.upgrade == ", "-1", "unsigned integer"),
        ("flyology.upgrade == ", "1.5", "unsigned integer"),
        ("flyology.upgrade == ", "09", "unsigned integer"),
        ("flyology.kind ", "= 1", "write =="),
        ("flyology.kind ==", "", "ends too early"),
        ("(flyology", "", "ends too early"),
        ("flyology.kind in {1 ", "2}", "commas"),
        ("flyology.digest", "[0] == 1", "slices"),
        ("len", "(flyology.digest) > 1", "functions"),
        ("flyology.kind ", "& 1", "bitwise"),
        ("flyology.kind ", "+ 1 == 2", "arithmetic"),
        ("flyology.kind", "#2 == 1", "layer operators"),
        ("flyology.kind == ", "${frame.number}", "macros"),
        ("flyology ", "xor flyology_event", "unexpected"),
        ("flyology.kind ", "contains 1", "needs text or bytes"),
        ("flyology.failure == ", '"open', "no closing quote"),
        ("flyology.failure == ", r'"\d"', "not an escape"),
        ("flyology.failure matches ", '"("', "pattern is wrong"),
        ("flyology.failure matches ", '"[[:alpha:]]"', "not supported"),
        ("frame.time > ", '"2024-01-01"', "frame.time_epoch"),
    ],
)
def test_an_error_has_its_column_and_cause(before, after, cause):
    with pytest.raises(FilterError) as refused:
        DisplayFilter(before + after)
    assert (refused.value.column, cause in refused.value.cause) == (len(before) + 1, True), refused.value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("!" * 20_000 + "flyology", "nests at most 100"),
        ("flyology or " * 6000 + "flyology", "65,536 characters"),
    ],
    ids=["deep", "long"],
)
def test_limits(text, cause):
    with pytest.raises(FilterError, match=cause):
        DisplayFilter(text)


@pytest.mark.parametrize(
    "text",
    ["!" * 100 + "flyology", "(" * 5000 + "flyology" + ")" * 5000, "flyology or " * 5000 + "flyology"],
    ids=["deep", "bracketed", "long"],
)
def test_filters_within_the_limits_work(batch, text):
    assert (DisplayFilter(text).mask(batch) == ~batch.batch.is_event).all()


def test_values_that_a_double_cannot_tell_apart(batch):
    def selected(test):
        return set(
            DisplayFilter(f"flyology.coordinator {test}")
            .apply(batch)
            .column("flyology.coordinator")
            .values.tolist()
        )

    assert selected("== 18446744073709551614") == {2**64 - 2}
    assert selected("in {9007199254740992}") == set()
    assert selected("> 0xfffffffffffffffe") == {2**64 - 1}


WORDS = """flyology flyology.kind flyology.failure flyology.digest frame.time_delta _ws.col.Info
Hello 1 0x 1.5 -1 00:11 "a" r"(" 'a' "\\x" "é" == != < ~ contains matches in not and or any all
{ } ( ) , .. !"""


@given(st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=2), max_size=6))
def test_any_text_is_a_filter_or_a_filter_error(batch, words):
    with suppress(FilterError):
        assert len(DisplayFilter(" ".join(words)).mask(batch)) == len(batch)
