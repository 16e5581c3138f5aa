import enum
from datetime import date, datetime, timedelta
from decimal import Decimal
from uuid import NAMESPACE_URL, uuid5

import msgspec
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    contains_eager,
    joinedload,
    mapped_column,
    relationship,
)

from queue_service import QueryRows, UsageError
from queue_service.batch.sources.base import ReadContext


class Size(enum.Enum):
    small = 0
    medium = 1
    large = 2


class Base(DeclarativeBase):
    pass


class Team(Base):
    __tablename__ = "teams"
    id: Mapped[int] = mapped_column(primary_key=True)
    score: Mapped[int] = mapped_column("points", default=0)
    players: Mapped[list["Player"]] = relationship()


class Player(Base):
    __tablename__ = "players"
    team_id: Mapped[int] = mapped_column(sa.ForeignKey("teams.id"), primary_key=True)
    shirt: Mapped[int] = mapped_column(primary_key=True)


KEYS = {
    "big": (sa.BigInteger, lambda n: 2**62 - n),
    "word": (sa.String(20), lambda n: ["a", "A", "a ", "é", "", "10", "9"][n]),
    "uuid": (sa.Uuid, lambda n: uuid5(NAMESPACE_URL, str(n))),
    "moment": (sa.DateTime, lambda n: datetime(2027, 1, 1) - timedelta(seconds=n / 2)),
    "zoned": (sa.DateTime(timezone=True), lambda n: datetime(2027, 1, 1 + n).astimezone()),
    "day": (sa.Date, lambda n: date(2027, 1, 1 + n)),
    "span": (sa.Interval, lambda n: timedelta(hours=7 * n)),
    "money": (sa.Numeric(12, 4), lambda n: Decimal(n) / 10),
    "single": (sa.Float(24), lambda n: n / 10 + 1 / 3),
    "raw": (sa.LargeBinary, lambda n: bytes([255 - n, 0])),
    "flag": (sa.Boolean, lambda n: bool(n % 2)),
    "size": (sa.Enum(Size), lambda n: Size(n % 3)),
}
things = sa.Table(
    "things",
    Base.metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    *(sa.Column(name, kind) for name, (kind, _) in KEYS.items()),
)


@pytest.fixture
def session(engine):
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add_all(
            Team(id=n, players=[Player(shirt=s) for s in range(n % 3)]) for n in range(1, 41)
        )
        session.commit()
        yield session


def all_rows(session, source, size=3):
    """Every row, with the cursor stored as JSON between pages."""
    context = ReadContext(None, lambda: session, None)
    cursor, total = source.start(context)
    rows = []
    while len(rows) <= total and (page := source.read(context, cursor, size)).rows:
        rows += page.rows
        cursor = msgspec.json.decode(msgspec.json.encode(page.cursor_after(len(page.rows))))
    assert len(rows) == total
    return rows


def test_every_row_comes_once_whatever_the_keys_type_with_ties_and_nulls(session):
    def values(n):
        return {name: None if n > 6 else make(n) for name, (_, make) in KEYS.items()}

    session.execute(things.insert(), [{"id": n + 1, **values(n % 9)} for n in range(27)])
    for key in [*KEYS, ["flag", things.c.word]]:
        rows = all_rows(session, QueryRows(sa.select(things.c.id), key), size=2)
        assert sorted(rows) == [(n + 1,) for n in range(27)], key


@pytest.mark.only("sqlite")
def test_a_datetime_that_sqlite_wrote_itself_is_a_key_too(session):
    session.execute(things.insert().values([{"moment": sa.func.now()}] * 7))
    assert len(all_rows(session, QueryRows(sa.select(things), things.c.moment))) == 7


def test_joins_aliases_groups_and_eager_loads_are_paged_whole(session):
    alias, twin = sa.alias(Team.__table__), sa.orm.aliased(Team)
    inner = sa.select(Team.id, Player.shirt).join(Team.players).subquery()
    for query, key in [
        (sa.select(Player.shirt), None),
        (sa.select(Team.id, Player.shirt).outerjoin(Team.players), Team.score),
        (sa.select(Team.id).where(Team.id == Player.team_id), None),
        (sa.select(Team.id, Team.score).order_by(Team.id.desc()), "score"),
        (sa.select(alias.c.id), None),
        (
            sa.select(Team.id, alias.c.id).join(alias, alias.c.id <= Team.id).where(Team.id < 9),
            None,
        ),
        (sa.select(Team.id, twin.id).join(twin, twin.id <= Team.id).where(Team.id < 9), Team.id),
        (sa.select(inner), ["id", "shirt"]),
        (sa.select(Player.team_id, sa.func.count()).group_by(Player.team_id), Player.team_id),
        (sa.select(Player.shirt).distinct(), "shirt"),
    ]:
        rows = all_rows(session, QueryRows(query, key))
        assert sorted(map(repr, rows)) == sorted(map(repr, session.execute(query))), str(query)
    teams = all_rows(session, QueryRows(sa.select(Team).options(joinedload(Team.players))))
    assert [(team.id, len(team.players)) for team in teams] == [(n, n % 3) for n in range(1, 41)]


@pytest.mark.only("sqlite")
def test_a_query_that_cannot_be_paged_safely_is_refused(session):
    keyless = sa.table("players", sa.column("shirt"))
    for arguments, complaint in [
        ([sa.select(Team).limit(5)], "its own LIMIT"),
        ([sa.text("SELECT 1")], r"needs a select\(\)"),
        ([sa.select(keyless)], "no primary key"),
        ([sa.select(keyless), "shirt"], "The key repeats"),
        ([sa.select(Team), "nope"], "key is 'nope'"),
        ([sa.select(Team), Team.id.desc()], "without desc"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            all_rows(session, QueryRows(*arguments))


def test_rows_may_change_under_a_batch_and_errors_name_their_keys(service, session):
    @service.operation
    def award(context):
        def give_point(team):
            team.score += 1
            assert team.id != 25

        context.each(QueryRows(sa.select(Team).where(Team.score == 0)), give_point, max_errors=1)

    batch_id = service.batch("T").add_operation(award).start()
    assert service.process_batch(batch_id, 0).total == 40
    session.execute(sa.delete(Team).where(Team.id.in_([3, 6, 39])))
    session.add_all([Team(id=50), Team(id=51)])
    session.commit()
    progress = service.process_batch(batch_id, None)
    assert (progress.success, progress.current) == (True, progress.total)
    assert session.execute(sa.select(Team.id, Team.score).where(Team.score != 1)).all() == [(25, 0)]
    assert [error.row for error in service.batch_errors(batch_id)] == [25]


def visit(run, source, look, **options):
    seen = []
    progress = run(lambda c: c.each(source, lambda row: seen.append(look(row)), **options))
    assert progress.success, progress.error
    return seen, progress


JOINED = sa.select(Team).join(Team.players)
EAGER = JOINED.options(contains_eager(Team.players))


@pytest.mark.parametrize(
    ("query", "key"),
    [
        (EAGER, None),
        (EAGER.order_by(Player.shirt.desc()), Team.score),
        (EAGER.where(Player.shirt > 0), None),
        (EAGER.distinct().order_by(Player.shirt), Team.id),
        (JOINED.options(joinedload(Team.players)), None),
        (sa.select(Team).outerjoin(Team.players).options(contains_eager(Team.players)), None),
    ],
)
def test_an_entity_with_an_eager_collection_comes_once_and_whole(service, run, session, query, key):
    def look(team):
        return team.id, [player.shirt for player in team.players]

    expected = sorted(map(look, session.scalars(query).unique()))
    seen, progress = visit(run, QueryRows(query, key), look)
    assert (seen, progress.total) == (expected, len(expected))


def test_columns_may_stand_beside_such_an_entity(run, session):
    source = QueryRows(EAGER.add_columns(Team.score))
    seen, _ = visit(run, source, lambda row: (row.Team.id, len(row.Team.players), *row[1:]))
    assert seen == [(n, n % 3, 0) for n in range(1, 41) if n % 3]


def test_a_join_that_loads_no_collection_repeats_its_entity_as_the_query_does(run, session):
    seen, _ = visit(run, QueryRows(JOINED), lambda team: team.id)
    assert seen == sorted(team.id for team in session.scalars(JOINED))


def test_a_filtered_collection_stays_filtered_after_a_bad_row(run, session):
    def look(team):
        assert team.id != 5
        return [player.shirt for player in team.players]

    seen, _ = visit(run, QueryRows(EAGER.where(Player.shirt > 0)), look, max_errors=1)
    assert seen == [[1]] * 12


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([EAGER, Player.shirt], "The key differs within one entity"),
        ([sa.select(Team.id, sa.func.count().over() + 1)], "window function"),
    ],
)
def test_a_query_whose_pages_would_differ_from_it_is_refused(run, session, arguments, complaint):
    assert complaint in run(lambda context: context.each(QueryRows(*arguments), id)).error


@pytest.mark.parametrize("query", [sa.select(Team), EAGER], ids=["plain", "eager"])
def test_a_row_whose_key_the_operation_moves_ahead_is_not_met_again(run, session, query):
    def award(team):
        assert team.score == 0
        team.score += 1

    expected = {team.id: 1 for team in session.scalars(query).unique()}
    _, progress = visit(run, QueryRows(query, Team.score), award)
    session.rollback()
    assert (
        dict(session.execute(sa.select(Team.id, Team.score).where(Team.score > 0)).all())
        == expected
    )
    assert progress.total == len(expected)
