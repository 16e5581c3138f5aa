"""What one would write by hand on a bare driver: lease a row, commit, work, delete it, commit."""

from abc import abstractmethod
from typing import Any

import msgspec
from sqlalchemy import make_url

from benchmarks.contenders.base import Contender
from benchmarks.harness import Bench

_INSERT = "INSERT INTO items (queue, data) VALUES (%s, %s)"
_NEXT = "FROM items WHERE expire = 0 ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED"


class _Loop(Contender):
    cursor: Any

    @abstractmethod
    def _claim(self) -> tuple[int, str] | None: ...

    def add_each(self, items: list[Any]) -> None:
        for item in items:
            self.cursor.execute(_INSERT, (self.names[0], _json(item)))

    def add_all(self, items: list[Any]) -> None:
        rows = [(name, _json(item)) for name, share in self.spread(items) for item in share]
        self.cursor.execute("BEGIN")
        self.cursor.executemany(_INSERT, rows)
        self.cursor.execute("COMMIT")

    def drain(self, count: int) -> None:
        while row := self._claim():
            self.seen.append(msgspec.json.decode(row[1]))
            self.cursor.execute("DELETE FROM items WHERE id = %s", row[:1])

    def size(self) -> int:
        self.cursor.execute("SELECT count(*) FROM items")
        return self.cursor.fetchone()[0]


class PyMySQLLoop(_Loop):
    def __init__(self, bench: Bench, queues: int = 1) -> None:
        import pymysql

        super().__init__(queues)
        address = make_url(bench.url("mysql")).translate_connect_args(username="user")
        self.cursor = bench.keep(pymysql.connect(**address, autocommit=True)).cursor()
        self.cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self.cursor.execute(
            "CREATE TABLE items (id BIGINT AUTO_INCREMENT PRIMARY KEY, queue VARCHAR(64),"
            " expire BIGINT NOT NULL DEFAULT 0, data MEDIUMTEXT, INDEX (expire, id))"
        )

    def _claim(self) -> tuple[int, str] | None:
        execute = self.cursor.execute
        execute("BEGIN")
        execute(f"SELECT id, data {_NEXT}")
        if row := self.cursor.fetchone():
            execute("UPDATE items SET expire = unix_timestamp() + 30 WHERE id = %s", row[:1])
        execute("COMMIT")
        return row


class PsycopgLoop(_Loop):
    def __init__(self, bench: Bench) -> None:
        import psycopg

        super().__init__()
        url = plain_url(bench.url("postgresql"))
        self.cursor = bench.keep(psycopg.connect(url, autocommit=True)).cursor()
        self.cursor.execute(
            "CREATE TABLE items (id BIGSERIAL PRIMARY KEY, queue TEXT,"
            " expire BIGINT NOT NULL DEFAULT 0, data TEXT); CREATE INDEX ON items (expire, id);"
            " SET enable_sort = off"
        )

    def _claim(self) -> tuple[int, str] | None:
        return self.cursor.execute(
            "UPDATE items SET expire = extract(epoch FROM now()) + 30"
            f" WHERE id = (SELECT id {_NEXT}) RETURNING id, data"
        ).fetchone()


#: By database, the name and the class of its loop.
LOOPS = {"postgresql": ("A psycopg loop", PsycopgLoop), "mysql": ("A PyMySQL loop", PyMySQLLoop)}


def plain_url(url: str) -> str:
    return url.replace("+psycopg", "")


def _json(item: Any) -> str:
    return msgspec.json.encode(item).decode()
