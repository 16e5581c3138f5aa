import io
import zipfile

import pytest

from queue_service import CsvRows, Fail, QueueService
from queue_service.web import batches, create_app, progress_path
from tests.storage import test_stored_data

pytestmark = pytest.mark.only("sqlite")


@pytest.fixture(autouse=True)
def patient_slices(monkeypatch):
    monkeypatch.setattr(batches, "_SLICE", 60)


@pytest.fixture
def start(service):
    """Starts a batch over these rows, of which a string raises."""

    @service.operation
    def add_one(context, rows):
        context.each(rows, lambda row: row + 1, max_errors=1)

    return lambda *rows, **options: (
        service.batch("Sums", **options).add_operation(add_one, rows).start()
    )


def test_a_get_only_looks_and_a_post_with_the_forms_token_advances(service, start, stranger):
    link = progress_path(service, batch_id := start(1, 2, init_message="Warming up."))
    assert "Sums 0% Warming up." in stranger.read(link)
    assert stranger.submit(link, csrf="wrong").status_code == 403
    assert service.batch_progress(batch_id).current == 0
    assert "Finished." in stranger.submit(link).text
    assert service.batch_progress(batch_id).success


def test_a_link_opens_its_own_batch_and_nothing_else(service, start, stranger):
    mine, other = start(1), start(2)
    secret = service.batch_secret(mine)
    page = stranger.visit(progress_path(service, mine))
    assert "<a " not in page.text
    wrong = [
        f"/progress/{other}/{secret}",
        f"/progress/99/{secret}",
        f"/progress/{mine}/{secret[:-1]}",
    ]
    answers = [ask(path) for path in wrong for ask in (stranger.visit, stranger.submit)]
    assert {(answer.status_code, answer.text) for answer in answers} == {(404, answers[0].text)}
    assert stranger.visit(f"/batches/{mine}").status_code == 403
    assert stranger.submit(f"/batches/{mine}/cancel").status_code == 403
    assert not any(batch.done for batch in service.batches())


def test_a_failure_shows_its_exceptions_to_an_operator_only(service, start, stranger, operator):
    batch_id = start("a", "b", error_message="Sorry.", redirect="/done")
    stranger.visit(link := progress_path(service, batch_id))
    for page in (stranger.submit(link), stranger.visit(link)):
        assert "Sorry." in page.text
        assert not any(word in page.text for word in ("TypeError", "concatenate", "/done"))
    assert "TypeError" in operator.read(f"/batches/{batch_id}")


def test_tolerated_rows_are_counted_for_the_user_and_listed_for_an_operator(
    service, start, stranger, operator
):
    service.process_batch(batch_id := start(1, "a"), None)
    page = stranger.read(progress_path(service, batch_id))
    assert "1 row could not be processed" in page
    assert "TypeError" not in page
    assert "Row 1 TypeError" in operator.read(f"/batches/{batch_id}")


@pytest.mark.parametrize(
    ("target", "followed"),
    [
        ("/done?a=1", True),
        ("https://example.org/", True),
        ("javascript:alert(1)", False),
        (" JavaScript:alert(1)", False),
        ("http://[", False),
        ("/a\r\nSet-Cookie: x=1", False),
    ],
)
def test_a_finished_batch_leads_on_only_to_a_web_page(service, start, stranger, target, followed):
    service.process_batch(batch_id := start(1, redirect=target), None)
    answer = stranger.visit(progress_path(service, batch_id))
    assert (answer.status_code, answer.location) == ((303, target) if followed else (200, None))
    assert followed or "onward" not in answer.text


def test_an_operator_cancels_resumes_and_advances_a_batch(service, start, operator):
    path = f"/batches/{start(1)}"
    assert "This was cancelled." in operator.submit(f"{path}/cancel").text
    assert "Finished." not in operator.submit(path).text
    operator.submit(f"{path}/resume")
    assert "Finished." in operator.submit(path).text
    assert "succeeded 100%" in operator.read("/batches")


def test_the_list_of_batches_is_paged(start, operator):
    for _ in range(51):
        start()
    assert operator.read("/batches").count("Sums") == 50
    assert operator.read("/batches").endswith("Page 1 Next")
    assert "Sums #1 " in operator.read("/batches?page=2")


def test_a_server_that_lacks_the_operation_watches(service, url, start):
    link = progress_path(service, start(1))
    with QueueService(url) as bare:
        client = create_app(bare, token="t").test_client()
        client.set_cookie("qs_csrf", "c")
        assert 'id="step"' in client.post(link, data={"csrf": "c"}).text


@pytest.fixture
def load(service, tmp_path):
    """Imports each of these contents as a CSV file, and returns the batch's id."""

    @service.operation
    def load_file(context, path, max_errors):
        def check(row):
            if not row["n"]:
                raise Fail("<b>Give a number.")
            int(row["n"])

        context.each(CsvRows(path, columns=["n"]), check, max_errors=max_errors)

    def load(*contents, max_errors=None, **options):
        batch = service.batch("Import", **options)
        for number, content in enumerate(contents):
            if content is not None:
                (tmp_path / f"stored{number}.csv").write_bytes(content)
            batch.add_operation(load_file, str(tmp_path / f"stored{number}.csv"), max_errors)
        return service.process_batch(batch.start(), None).batch_id

    return load


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (b"m\n1\n", "The file is missing the column"),
        (b"n\n\xe9\n", "The file, row 2, is not UTF-8 text. Save it as CSV"),
        (b'n\n"1\n', "The file, row 2, has an unclosed quote"),
        (b"PK\x03\x04", "The file is a workbook"),
        (b"n\n1\nx\n2\n", "It stopped at row 3. The rows after that one were not processed."),
        (None, "An error stopped this job."),
    ],
)
def test_the_user_is_told_of_a_fault_in_their_file_without_our_paths(
    service, load, stranger, tmp_path, content, told
):
    page = stranger.read(progress_path(service, load(content, max_errors=0)))
    assert told in page
    assert not any(word in page for word in (tmp_path.name, "stored0", "=", "Rows", "ValueError"))


def test_failed_rows_hold_back_the_redirect_and_are_downloaded_behind_the_link(
    service, load, stranger, operator
):
    batch_id = load(b"N,Name\n1,a\n,<i>\nx,c\n" + b",d\n" * 300, redirect="/done")
    link = progress_path(service, batch_id)
    page = stranger.read(link)
    assert "302 rows could not be processed. Row 3: &lt;b&gt;Give a number. Row 4: This" in page
    assert "And 292 more." in page
    assert page.endswith("Download the failed rows Continue")
    own = stranger.visit(f"{link}/failed-rows", buffered=True)
    assert own.text.splitlines()[:3] == [
        "\ufeffRow in the original file,Why this row failed,N,Name",
        "3,<b>Give a number.,,<i>",
        "4,This row could not be processed.,x,c",
    ]
    assert len(own.text.splitlines()) == 303
    assert own.headers["Content-Disposition"] == "attachment; filename=failed-rows.csv"
    assert own.headers["Cache-Control"] == "no-store"
    assert stranger.visit(f"{link}x/failed-rows").status_code == 404
    assert stranger.visit(f"/batches/{batch_id}/failed-rows").status_code == 403

    page = operator.read(f"/batches/{batch_id}")
    assert "Row 3 of stored0.csv &lt;b&gt;Give a number. N Name &lt;i&gt;" in page
    assert "4,ValueError" in operator.visit(f"/batches/{batch_id}/failed-rows", buffered=True).text


def test_the_failed_rows_of_several_files_come_as_one_archive(service, load, stranger):
    link = progress_path(service, load(b"n\nx\n", b"n\n1\n", b"a;n\n1;y\n"))
    content = stranger.visit(f"{link}/failed-rows", buffered=True).data
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        endings = {name: archive.read(name)[-6:] for name in archive.namelist()}
    assert endings == {"failed-rows.csv": b"d.,x\r\n", "failed-rows-2.csv": b";1;y\r\n"}


def test_the_user_sees_no_key_of_a_query_or_index_of_a_list(service, start, stranger, operator):
    service.process_batch(batch_id := start("a"), None)
    link = progress_path(service, batch_id)
    assert stranger.read(link).endswith("1 row could not be processed.")
    assert stranger.visit(f"{link}/failed-rows").status_code == 404
    assert '0,"TypeError' in operator.visit(f"/batches/{batch_id}/failed-rows", buffered=True).text


def test_row_errors_of_the_first_release_open_and_show_the_user_no_exception(
    service, engine, visitor
):
    test_stored_data.load(engine, (test_stored_data.HERE / "0003_sqlite.sql").read_text("utf-8"))
    operator, stranger = visitor(authorize=lambda _: True), visitor(authorize=lambda _: False)
    batch = next(batch for batch in service.batches() if batch.error_count and batch.done)
    [error] = service.batch_errors(batch.batch_id)
    assert (error.reason, error.file, error.cells) == ("", None, ())
    name = error.error.partition(":")[0]
    assert f"Row {error.row} {name}" in operator.read(f"/batches/{batch.batch_id}")
    assert name in operator.visit(f"/batches/{batch.batch_id}/failed-rows", buffered=True).text
    page = stranger.read(progress_path(service, batch.batch_id))
    assert ("1 row could not be processed" in page, name in page) == (True, False)


def test_a_batch_that_has_not_started_is_shown_as_waiting(start, operator):
    path = f"/batches/{start(1)}"
    assert all("waiting" in operator.read(page) for page in (path, "/batches"))
