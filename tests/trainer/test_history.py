"""What a member of a new view has missed, by its history and the furthest one."""

import pytest

from qnd.contracts.membership import View
from qnd.distributed.history import History, Missed, furthest, missed

VIEWS = {name: View(number=number, id=name) for number, name in enumerate("abcd", 1)}
NEWCOMER = History(ticket="here", is_newcomer=True)


def after(events):
    """A letter is a view, `+` a sum, and `!` a sum that leaves all waiting."""
    history = History()
    for each in events:
        if each in VIEWS:
            history = history.after_forming(VIEWS[each])
        else:
            history = history.after_sum("here" if each == "!" else None)
    return history


@pytest.mark.parametrize(
    ("own", "best", "lacks"),
    [
        ("", "", ""),
        ("", "a", "a"),
        ("a++", "a++", ""),
        ("a+", "a++", "+"),
        ("a", "a+", "+"),
        ("a+", "a++bc", "+bc"),
        ("a+b", "a+bc", "c"),
        ("a+b", "a+b+c", "+c"),
        # It cannot have entered the others' last sum.
        ("a+", "a+++", None),
        ("a+", "a+b+", None),
        # It has gone another way.
        ("a+b", "a+c", None),
        ("a+b+", "a+c+", None),
        ("a++", "a+b", None),
        ("a+b", "a++", None),
    ],
)
def test_a_member_is_told_what_it_lacks_or_must_leave(own, best, lacks):
    views = tuple(VIEWS[each] for each in lacks or "" if each in VIEWS)

    found = missed(after(own), after(best))

    assert found == (None if lacks is None else Missed("+" in lacks, views))


@pytest.mark.parametrize(
    ("best", "joins"), [("a+!", True), ("a+!!bc", True), ("a+!+", False), ("a+", False)]
)
def test_a_newcomer_joins_only_where_the_others_still_wait(best, joins):
    assert missed(NEWCOMER, after(best)) == (Missed() if joins else None)
    assert missed(History(ticket="elsewhere", is_newcomer=True), after(best)) is None


@pytest.mark.parametrize(
    ("histories", "rank"),
    [
        ([after("a+"), after("a++"), after("a+")], 1),
        ([after("a++"), after("a+b")], 1),
        ([NEWCOMER, after("")], 1),
        ([NEWCOMER, NEWCOMER], None),
    ],
)
def test_the_furthest_has_the_latest_view_and_then_the_most_sums(histories, rank):
    assert furthest(histories) == rank
