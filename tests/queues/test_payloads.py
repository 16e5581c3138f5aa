import enum
from collections import OrderedDict
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service import PayloadError, UsageError
from queue_service.queues.payloads import Codec

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)
ANYTHING = st.recursive(
    JSON
    | st.floats()
    | st.binary()
    | st.dates()
    | st.uuids()
    | st.decimals(allow_nan=False)
    | st.text(st.characters(codec=None))
    | st.frozensets(st.integers()),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text() | st.integers() | st.none(), inner, max_size=3)
    ),
    max_leaves=6,
)


@dataclass
class Order:
    id: UUID
    placed: datetime
    total: Decimal
    lines: list[tuple[str, int]]


@dataclass(eq=False)
class Opaque:
    n: int


class Address(pydantic.BaseModel):
    zip_code: str = pydantic.Field(alias="zip")
    since: date


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Colour(enum.Enum):
    RED = 1


def round_trip(value, kind=None):
    codec = Codec(kind)
    return codec.decode(codec.encode(value))


@given(JSON)
def test_json_values_arrive_as_they_left(value):
    assert repr(round_trip(value)) == repr(value)


@given(ANYTHING)
def test_any_value_arrives_equal_or_is_refused(value):
    try:
        arrived = round_trip(value)
    except PayloadError:
        return
    assert arrived == value


@settings(max_examples=15)
@given(values=st.lists(JSON, max_size=5))
def test_any_json_survives_the_database(queue, values):
    values = [*values, "\0 \\u0000 😀 ' \" %s \uffff"]
    queue.create_items(values)
    queue.create_item(values)
    assert [item.data for item in queue.claim_items(99, 3600)] == [*values, values]


def test_a_tuple_arrives_as_a_list():
    assert round_trip(OrderedDict(a=(1, (2, 3)), b=())) == {"a": [1, [2, 3]], "b": []}


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ({"a": [1, float("nan")]}, r"data\['a'\]\[1\] is nan"),
        ({"a": {1: "x"}}, r"data\['a'\]\[1\]"),
        ({1: "x", "1": "y"}, r"data\[1\]"),
        ([datetime.now(UTC)], r"data\[0\] is the datetime"),
        ({"raw": b"x"}, r"data\['raw'\] is the bytes"),
        ({"s": {1}}, r"data\['s'\] is the set"),
        ([0, [object()]], r"data\[1\]\[0\] cannot be stored"),
        ({"t": "\ud800"}, r"data\['t'\] cannot be stored"),
        (Decimal("1.5"), "Decimal"),
        (Colour.RED, "Colour"),
        (Opaque(1), "Opaque"),
        ("x" * 2**20, "limit is 1,048,576"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace"),
)
def test_what_would_change_is_refused_by_its_place(value, place):
    with pytest.raises(PayloadError, match=place):
        Codec().encode(value)


def test_a_payload_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(PayloadError, match="contains itself"):
        Codec().encode(loop)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Order, Order(UUID(int=7), datetime.now(UTC), Decimal("19.90"), [("tofu", 2)])),
        (Address, Address(zip="01234", since=date(2020, 1, 1))),
        (list[Address], [Address(zip="1", since=date(2020, 1, 1))]),
        (dict[int, UUID], {1: UUID(int=1)}),
        (Colour, Colour.RED),
        (bytes, b"\0\xff"),
        (int | None, None),
        (object, {"any": 1}),
    ],
)
def test_typed_payloads_arrive_typed(kind, value):
    assert repr(round_trip(value, kind)) == repr(value)


def test_a_dataclass_without_equality_is_compared_by_its_fields():
    assert round_trip(Opaque(3), Opaque).n == 3


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (int, "5", "Expected `int`, got `str`"),
        (Opaque, Opaque("x"), r"data\.n"),
        (Opaque, {"n": 1}, "would arrive as the Opaque"),
        (Login, Login(password="secret"), r"data\.password"),
        (Address, {"zip": 1}, "does not fit Address"),
    ],
)
def test_a_payload_of_the_wrong_type_is_refused(kind, value, message):
    with pytest.raises(PayloadError, match=message):
        Codec(kind).encode(value)


def test_a_type_that_json_cannot_tell_apart_is_refused():
    with pytest.raises(UsageError, match="cannot have the type"):
        Codec(Order | Opaque)


def test_a_datetime_in_the_repeated_hour_arrives_as_the_same_instant():
    for fold in (0, 1):
        moment = datetime(2027, 11, 7, 1, 30, fold=fold, tzinfo=ZoneInfo("America/New_York"))
        assert round_trip(moment, datetime).timestamp() == moment.timestamp()


def test_the_extra_fields_of_a_model_are_checked_too():
    class Open(pydantic.BaseModel, extra="allow"):
        n: int

    with pytest.raises(PayloadError, match=r"data\.when"):
        Codec(Open).encode(Open(n=1, when=datetime.now(UTC)))


@pytest.mark.only("sqlite")
def test_whatever_a_type_raises_as_it_is_built_fails_only_that_item(service):
    @dataclass
    class Plan:
        name: str

        def __post_init__(self):
            self.price = {"basic": 1}[self.name]

    service.queue("q").create_items([{"name": "withdrawn"}, {"name": "basic"}])
    assert service.queue("q", Plan).claim_item().data == Plan("basic")
    assert "KeyError" in service.queue("q", Plan).failed_items()[0].error


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: {"]}": v}, lambda v: ["\\", '"]', v, "[{"], lambda v: (v,)]
)
def test_a_payload_is_nested_at_most_200_deep(service, queue, wrap):
    for depth in (201, 900, 5000):
        with pytest.raises(PayloadError, match="200 levels"):
            queue.create_item(nested(depth, wrap))
    queue.create_items([nested(200, wrap), [wrap(0)] * 1000, "[" * 1000])
    service.worker("q")(lambda data: None)
    assert service.run_queues().processed == 3
