import gzip
import json
import re
from dataclasses import dataclass
from datetime import date

import pytest

from tests.support.operating import command, failed_item, one_in_each_state

pytestmark = pytest.mark.only("sqlite")


@dataclass
class Order:
    number: int
    day: date


def payloads(queue):
    return [item.data for item in queue.claim_items(100)]


def test_enqueue_adds_one_item_with_its_options_and_tells_of_a_merge(service, queue):
    words = ["enqueue", "q", '{"é": [1]}', "--key", "k", "--delay", "5m", "--priority", -3]
    first = command(service, *words, "--json")
    assert json.loads(first.stdout) == {"added": 1, "item_id": 1}
    assert "no worker for 'q'" in first.stderr
    assert "Merged" in command(service, *words).stdout
    item = json.loads(command(service, "show", 1, "--json").stdout)
    assert (item["data"], item["state"], item["priority"]) == ({"é": [1]}, "delayed", -3)


@pytest.mark.parametrize(
    "lines",
    [
        b'1\n"\xc3\xa9"\nnull\n',
        b'\xef\xbb\xbf1\r\n\r\n  "\xc3\xa9" \r\nnull\r\n\r\n',
        b'\n1\n"\\u00e9"\nnull',
        b'1\r"\xc3\xa9"\rnull\r',
    ],
)
def test_enqueue_reads_json_lines_as_people_save_them(service, queue, lines):
    assert command(service, "enqueue", "q", input=lines).stdout == "Added 3 items.\n"
    assert payloads(queue) == [1, "é", None]


@pytest.mark.parametrize(
    "line",
    [b"{oops}", b"NaN", b"1e999", b'"\xff"', b"1 2", b"[" * 10**5, b'"%s"' % (b"x" * 2**20)],
    ids=lambda line: ascii(line[:6]),
)
def test_a_bad_line_is_named_and_nothing_is_added(service, queue, line):
    done = command(service, "enqueue", "q", input=b"1\n\n" + line + b"\n4\n")
    assert done.exit_code == 2
    assert done.stderr.startswith("Error: Line 3: ")
    assert queue.number_of_items() == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[\n  1,\n  2\n]\n", "begins a JSON array .* jq -c '.\\[\\]'"),
        (b'[{"id": 1},\r\n {"id": 2}]', "begins a JSON array"),
        (b'{\n  "id": 1\n}\n', "begins a JSON value that does not end on that line"),
        *(
            ('{"id": 1}\n'.encode(name), "is UTF-16")
            for name in ("utf-16", "utf-16-le", "utf-16-be")
        ),
        ("1\n2\n".encode("utf-16-le"), "is UTF-16"),
        ('1\n"é"\n'.encode("cp1252"), "Line 2: It is not UTF-8"),
        (gzip.compress(b"1\n", mtime=0), "is compressed with gzip"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_input_that_is_not_json_lines_is_named_for_what_it_is(service, queue, content, cause):
    done = command(service, "enqueue", "q", input=content)
    assert (done.exit_code, queue.number_of_items()) == (2, 0)
    assert re.search(cause, done.stderr.replace("`", ""))


def test_an_array_on_a_line_of_its_own_is_one_item_and_alone_gets_a_note(service, queue):
    assert "one JSON array" in command(service, "enqueue", "q", input="[1, 2]\n").stderr
    assert "one JSON array" not in command(service, "enqueue", "q", input="[3]\n[4]\n").stderr
    assert payloads(queue) == [[1, 2], [3], [4]]


def test_enqueue_holds_a_payload_to_the_workers_type(service):
    @service.worker("orders")
    def ship(order: Order): ...

    refused = command(service, "enqueue", "orders", '{"number": "7", "day": "2027-01-04"}')
    assert refused.exit_code == 2
    assert "data.number" in refused.stderr
    command(service, "enqueue", "orders", '{"number": 7, "day": "2027-01-04"}')
    [listed] = json.loads(command(service, "items", "orders", "--json").stdout)
    assert listed["data"] == {"number": 7, "day": "2027-01-04"}
    assert payloads(ship.queue) == [Order(7, date(2027, 1, 4))]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["enqueue", "q", "hello"], "Quote it for the shell"),
        (["enqueue", "q", "--key", "k"], "would merge all lines"),
        (["enqueue", "q", "1", "--priority", 2**40], "priority is"),
        (["enqueue", "qs:hook:x", "1"], "reserved"),
        (["items", "q", "--limit", -1], "limit is -1"),
        (["show", 7], "no item 7"),
        (["show", 10**30], "whole number"),
    ],
)
def test_a_mistake_gets_its_cause_and_exit_code_2(service, words, cause):
    done = command(service, *words, input="1\n")
    assert done.exit_code == 2
    assert cause in done.stderr


def test_items_lists_every_state_or_one_and_points_to_the_next_page(service, queue):
    assert command(service, "items", "q").stdout == "'q' has no items.\n"
    one_in_each_state(queue)
    rows = command(service, "items", "q").stdout.splitlines()[1:]
    assert [row.split()[1] for row in rows] == ["waiting", "delayed", "leased", "failed"]
    assert rows[3].endswith("ValueError: broken")
    queue.create_items(range(5))
    page = command(
        service, "items", "q", "--state", "waiting", "--limit", 2, "--offset", 2, "--json"
    )
    assert [item["data"] for item in json.loads(page.stdout)] == [1, 2]
    assert "--offset 4" in page.stderr


def test_show_prints_the_traceback_of_each_attempt(service):
    @service.worker("q", max_attempts=2, backoff=0)
    def work(data, item):
        raise ValueError(f"try {item.attempts}")

    item_id = work.queue.create_item({"id": 7})
    service.run_queues()
    text = command(service, "show", item_id).stdout
    assert text.count("Traceback (most recent call last)") == 2
    assert text.index('"id": 7') < text.index("ValueError: try 1") < text.index("Attempt 2")


def test_users_text_never_reaches_the_terminal_as_a_control_sequence(service, advance):
    nasty = "\x1b[2J\x9b\u202e[bold]x"
    item_id = failed_item(service.queue(nasty), nasty, nasty, key=nasty)
    service.queue(nasty).create_item(1)
    advance(10**4)
    for words in (["status"], ["health"], ["items", nasty], ["show", item_id], ["purge", nasty]):
        output = command(service, *words, input="n\n").output
        assert "[bold]x" in output
        assert not set(output) & set("\x1b\x9b\u202e")


def test_enqueue_refuses_a_huge_line_without_reading_it_all(site, queue, tmp_path):
    site.write()
    with open(tmp_path / "huge", "wb+", buffering=0) as huge:
        huge.write(b"1\n")
        huge.truncate(200 * 2**20)
        huge.seek(0)
        done = site.run("queue-service", "enqueue", "q", stdin=huge)
        assert huge.tell() < 20 * 2**20
    assert (done.returncode, queue.number_of_items()) == (2, 0)
    assert "Line 2 is too long" in done.stderr


@pytest.mark.only("sqlite")
def test_a_task_is_enqueued_with_options_found_and_shown_with_its_result(service):
    @service.task
    def greet(name: str) -> dict:
        return {"text": f"Hello, {name}\x1b"}

    def enqueue(name, *options):
        return command(service, "enqueue", "greet", json.dumps({"name": name}), *options)

    assert enqueue("first", "--key", "k", "--delay", "1h").exit_code == 0
    assert "Item 1 is now" in enqueue("Second", "--key", "k", "--replace", "--group", "g").stdout
    enqueue("late", "--deadline", "2020-01-01T00:00Z")
    enqueue("daily", "--key", "d", "--repeat", "@daily", "--deadline", "10m")
    assert "needs a key" in enqueue("bad", "--replace").stderr
    assert "time zone" in enqueue("bad", "--deadline", "2031-01-01").stderr
    assert "name: Expected `str`" in enqueue(7).stderr
    service.run_queues()

    def found(*options):
        listed = json.loads(command(service, "items", "greet", "--json", *options).stdout)
        return [(item["state"], item["result"]) for item in listed]

    done = ("done", {"text": "Hello, Second\x1b"})
    assert found() == [("delayed", None), done, ("expired", None)]
    assert found("--search", "SECOND") == found("--key", "k") == found("--group", "g") == [done]
    assert "no matching items" in command(service, "items", "greet", "--key", "x").stdout
    assert 'Result:\n{\n  "text": "Hello, Second\\u001b"' in command(service, "show", 1).stdout
    assert "Repeats:       @daily" in command(service, "show", 3).stdout
