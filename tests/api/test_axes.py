import pytest

from qnd_api.axes import Axis
from qnd_api.errors import Error


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("a=1, 2", {"values": ("1", "2")}),
        ("a=[32,32],[64, (1,2)]", {"values": ("[32,32]", "[64, (1,2)]")}),
        ("a='x,y',it's,b's", {"values": ("'x,y'", "it's", "b's")}),
        ("a=../x,x=y", {"values": ("../x", "x=y")}),
        ("a=1..8", {"low": 1, "high": 8}),
        ("a=0..0.5", {"low": 0.0, "high": 0.5}),
        ("a = log:1e-4 .. .1", {"low": 1e-4, "high": 0.1, "log": True}),
    ],
)
def test_values_stay_whole_and_a_range_has_the_kind_of_its_ends(text, fields):
    axis = Axis.parse(text)

    assert (axis, type(axis.low)) == (Axis(name="a", **fields), type(fields.get("low")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a", "expected NAME=A,B,C"),
        ("=1", "expected NAME=A,B,C"),
        ("a=1,,2", "expected NAME=A,B,C"),
        ("a=log:1", "expected NAME=A,B,C"),
        ("a=1..2,5", "expected NAME=A,B,C"),
        ("a=[1,2", "brackets do not match"),
        ("a=2..1", "from a lower number to a higher"),
        ("a=log:0..1.0", "must begin above 0"),
        ("a=0..1", "write 0.0..1.0 for fractions"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(Error, match=message):
        Axis.parse(text)
