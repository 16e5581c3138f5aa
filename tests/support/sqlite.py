"""Looking at a SQLite file from another process, which disturbs no lock of this one."""

import json
import subprocess
import sys

_SCRIPT = """
import json, sqlite3, sys
connection = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=float(sys.argv[2]))
try:
    print(json.dumps([connection.execute(sql).fetchall() for sql in sys.argv[3:]][-1]))
except sqlite3.Error as error:
    print(json.dumps([[str(error)]]))
connection.close()
"""


def ask(path, *statements, timeout=5):
    """The first column of the last statement's rows, or the error's text in a list."""
    command = [sys.executable, "-SIc", _SCRIPT, str(path), str(timeout), *statements]
    return [row[0] for row in json.loads(subprocess.check_output(command))]


def payloads(path):
    assert ask(path, "PRAGMA integrity_check") == ["ok"]
    return [json.loads(data) for data in ask(path, "SELECT data || '' FROM qs_items ORDER BY id")]


def journal_mode(path):
    return ask(path, "PRAGMA journal_mode")[0]
