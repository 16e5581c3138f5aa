import html
import re
from urllib.parse import urlencode

import pytest

from tests.support.operating import failed_item, one_in_each_state
from tests.support.pages import listed, words
from tests.support.waiting import wait_until

sqlite = pytest.mark.only("sqlite")


def test_the_pages_show_the_counts_the_chart_and_each_states_items(service, queue, operator):
    service.worker("done")(lambda data: None).queue.create_items(range(1200))
    service.run_queues()
    ids = one_in_each_state(queue)
    assert "q no worker 1 1 1 1" in operator.read("/")
    for path in ("/", "/?span=day", "/queue?name=done"):
        assert "1,200 done 0 retried 0 failed" in operator.read(path)
    for state, item_id in ids.items():
        assert listed(operator.visit(f"/queue?name=q&state={state}")) == [item_id]
        assert f"Item {item_id} {state}" in operator.read(f"/items/{item_id}")
    assert listed(operator.visit("/failures")) == [ids["failed"]]


@sqlite
def test_lists_are_paged_and_any_page_number_leads_to_the_nearest(queue, operator):
    queue.create_items(range(120))
    pages = {"2": (51, 100), "3": (101, 120), "9" * 30: (101, 120), "-1": (1, 50), "x": (1, 50)}
    for page, (first, last) in pages.items():
        assert listed(operator.visit(f"/queue?name=q&page={page}")) == [*range(first, last + 1)]
    assert "Page 2 of 3 Previous Next" in operator.read("/queue?name=q&page=2")


@pytest.mark.parametrize("path", ["/queue?name=q", "/failures"])
def test_a_held_group_goes_on_after_its_item_is_retried_or_discarded(service, operator, path):
    broken, ran = {"a1", "b1"}, []

    @service.worker("q", ordered=True, max_attempts=1)
    def work(name):
        assert name not in broken
        ran.append(name)

    work.queue.create_items(["a1", "a2", "b1", "b2"], group=lambda name: name[0])
    service.run_queues()
    assert "q 2 held groups" in operator.read("/")
    broken.clear()
    page = operator.press(operator.visit(path), "Retry the item that holds a")
    page = operator.press(operator.press(page, "Discard the item that holds b"), "Delete 1 item")
    assert "Held groups" not in page.text
    service.run_queues()
    assert sorted(ran) == ["a1", "a2", "b2"]


@sqlite
def test_a_mistyped_name_shows_no_queue_and_cannot_be_paused(service, operator):
    service.worker("emails")(lambda data: None)
    for page in (operator.visit("/queue?name=emials"), operator.submit("/pause?name=emials")):
        assert page.status_code == 404
        assert "Did you mean &#39;emails&#39;?" in page.text
    assert operator.submit("/resume?name=emials").status_code == 404
    assert "emials" not in operator.read("/")
    assert "No waiting items" in operator.read("/queue?name=emails")


@sqlite
def test_a_running_item_shows_its_progress_and_that_it_is_being_cancelled(queue, operator):
    queue.create_item(1)
    (item := queue.claim_item()).report(0.999, "Almost there")
    wait_until(lambda: "99% Almost there" in operator.read("/queue?name=q"))
    page = operator.visit("/queue?name=q")
    page = operator.press(operator.press(page, f"Cancel item {item.item_id}"), "Cancel 1 item")
    assert "Almost there cancelling" in words(page)
    assert "Cancel item" not in page.text
    queue.delete_item(item)
    assert queue.get_item(item.item_id).state == "cancelled"


@sqlite
@pytest.mark.parametrize("name", ["a/../b", "..", "x?y=1&z#%41", " two\nlines ", "キュー", '"><i>'])
def test_any_queue_name_can_be_opened_and_paused(service, operator, name):
    item_id = service.queue(name).create_item(1)
    link = re.search(r'<th scope="row"><a href="(.+?)"', operator.visit("/").text)[1]
    page = operator.get(html.unescape(link))
    assert listed(page) == [item_id]
    action = re.search(r'action="/admin/queues(/pause.+?)"', page.text)[1]
    operator.submit(html.unescape(action))
    assert service.queue(name).stats().paused
    operator.submit(f"/resume?{urlencode({'name': name})}")
    assert not service.queue(name).stats().paused


@sqlite
def test_users_text_is_text_on_every_page(service, operator):
    nasty = "<img src=x>{{ 7 * 7 }}"

    def fail(context=None):
        raise ValueError(nasty)

    @service.operation
    def rows(context):
        context.message = nasty
        context.each([1], fail, max_errors=1)

    item_id = failed_item(service.queue(nasty), nasty, nasty, key=nasty, group=nasty)
    service.cron(name=nasty)(fail)
    batch = service.batch(nasty, error_message=nasty, progress_message=nasty)
    batch_id = batch.add_operation(rows).add_operation(service.operation(fail)).start()
    service.run_cron()
    query = urlencode({"name": nasty})
    paths = ["/", "/failures", "/schedules", "/batches", f"/queue?{query}", f"/items/{item_id}"]
    pages = [*map(operator.visit, [*paths, f"/batches/{batch_id}", f"/items/99?{query}"])]
    pages += [
        operator.press(pages[1], f"Delete item {item_id}"),
        operator.press(pages[2], "Run now"),
    ]
    pages += [operator.visit(f"/search?{urlencode({name: nasty})}") for name in ("q", "error")]
    for page in pages:
        assert html.escape(nasty) in page.text
        assert "<img src=x" not in page.text


@sqlite
def test_a_wrong_request_gets_its_cause_and_not_a_server_error(queue, operator):
    queue.create_queue()
    for path, status in {
        "/queue": 400,
        "/queue?name=qs:hook:x": 400,
        "/queue?name=%00": 400,
        "/queue?name=q&state=x&span=x": 200,
        "/items/7": 404,
        f"/items/{10**30}": 400,
        f"/batches/{10**30}": 404,
        f"/batches?page={10**30}": 200,
        "/nowhere": 404,
        "/search?q=%00&in=x&part=x&page=x": 200,
        f"/search?q={10**30}&in=id&page={10**30}": 200,
        "/search?q=%00&in=key": 400,
        f"/search?q={'x' * 501}": 400,
        "/confirm?change=made-up": 400,
    }.items():
        assert operator.visit(path).status_code == status, path
    for form in ({"row": "x"}, {"all": ""}, {"row": f'[{10**30},"q","failed",0]'}):
        assert operator.submit("/retry", **form).status_code == 400
    assert operator.submit("/retry", back="//example.org").request.path == "/admin/queues/"


@sqlite
def test_kept_items_have_tabs_results_and_metrics(service, operator):
    task = service.task(name="t")(lambda: "<b>bold</b>")
    done, cancelled = task.enqueue(), task.enqueue()
    task.queue.cancel_item(cancelled)
    service.run_queues()
    assert "Failed 0 Done 1 Cancelled 1" in operator.read("/queue?name=t")
    assert listed(operator.visit("/queue?name=t&state=cancelled")) == [cancelled]
    assert "No expired items" in operator.read("/queue?name=t&state=expired")
    assert "Result: &#34;&lt;b&gt;bold" in operator.read("/queue?name=t&state=done")
    assert "Result &#34;&lt;b&gt;bold" in operator.read(f"/items/{done}")
    assert 'items{queue="t",state="done"} 1.0' in operator.visit("/metrics").text
