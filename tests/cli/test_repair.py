import json

import pytest

from tests.support.operating import command, failed_item, one_in_each_state

pytestmark = pytest.mark.only("sqlite")


def test_retry_takes_ids_or_one_queues_failures_but_never_nothing(service, queue):
    ids = [failed_item(queue) for _ in range(4)]
    failed_item(service.queue("other"))
    for words in ([], ["q"], ["1x", "--queue", "q"]):
        assert "or --queue QUEUE for all" in command(service, "retry", *words).stderr
    assert command(service, "retry", ids[0]).stdout == "Retried 1 item.\n"
    assert json.loads(command(service, "retry", "--queue", "q", "--json").stdout) == {"retried": 3}
    assert [item.item_id for item in queue.claim_items(9)] == ids
    assert service.queue("other").stats().failed == 1


def test_delete_removes_the_named_items_or_none_of_them(service, queue):
    ids = one_in_each_state(queue)
    assert command(service, "delete", ids["failed"], 99).exit_code == 2
    assert command(service, "delete", ids["failed"], ids["waiting"]).stdout == "Deleted 2 items.\n"
    assert (queue.number_of_items(), queue.stats().failed) == (2, 0)


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_purge_asks_first_and_takes_silence_for_no(service, queue, answer):
    one_in_each_state(queue)
    done = command(service, "purge", "q", input=answer)
    assert "Delete 3 queued items and 1 failed item of 'q' for good?" in done.stderr
    assert done.exit_code == 1
    assert (queue.number_of_items(), queue.stats().failed) == (3, 1)


def test_purge_deletes_the_failures_or_everything(service, queue):
    one_in_each_state(queue)
    assert command(service, "purge", "q", "--failed", "-y").stdout == "Deleted 1 item.\n"
    assert command(service, "purge", "q", input="y\n").stdout.endswith("Deleted 3 items.\n")
    assert json.loads(command(service, "purge", "q", "--json").stdout) == {"deleted": 0}


def test_a_pause_lasts_until_resume_or_for_its_duration(service, queue, advance):
    queue.create_items(range(2))
    assert command(service, "pause", "q").stderr == ""
    assert queue.claim_item() is None
    assert command(service, "resume", "q").stdout == "'q' is resumed.\n"
    assert queue.claim_item()
    command(service, "pause", "q", "--for", "5m")
    assert queue.claim_item() is None
    advance(300)
    assert queue.claim_item()


def test_a_mistyped_queue_is_pointed_out(service):
    assert "Check the name" in command(service, "pause", "emial").stderr
    assert "was not paused" in command(service, "resume", "email").stdout


def test_cancel_takes_ids_or_a_key_and_refuses_items_that_have_ended(service, queue):
    ids = one_in_each_state(queue)
    queue.create_item(1, key="k", repeat="@daily")
    for words in ([], ["--queue", "q"], ["--key", "k"], [1, "--key", "k"]):
        assert "both --queue QUEUE and --key" in command(service, "cancel", *words).stderr
    assert "is failed already" in command(service, "cancel", ids["waiting"], ids["failed"]).stderr
    assert (
        command(service, "cancel", ids["waiting"], ids["leased"]).stdout == "Cancelled 2 items.\n"
    )
    assert command(service, "cancel", "--queue", "q", "--key", "k").stdout == "Cancelled 1 item.\n"
    assert "FAILED  CANCELLED" in command(service, "status").stdout
    assert "1 failed item and 2 kept items" in command(service, "purge", "q", input="y\n").stderr
    assert queue.find_items() == []


def test_a_pattern_stands_for_the_queues_that_match_it(service):
    names = ("mail.a", "mail.b", "mailer", "why?", "whys")
    for name in names:
        service.worker(name)(lambda data: None).queue.create_item(name)
    assert service.run_queues("mail.*").processed == 2
    for pattern in ("mail.*", "why?"):
        command(service, "pause", pattern)
    assert [n for n in names if service.queue(n).stats().paused] == ["mail.a", "mail.b", "why?"]
    listed = command(service, "items", "*").stdout.splitlines()
    assert [line.split()[0] for line in listed] == ["QUEUE", "mailer", "why?", "whys"]
    assert "No queue matches" in command(service, "purge", "post.*", "--yes").stderr
    assert command(service, "purge", "w*", "--yes").stdout == "Deleted 2 items.\n"
