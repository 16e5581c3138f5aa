import msgspec
import xlsxwriter
from sqlalchemy import text

from queue_service.batch.sources.base import ReadContext


def enter(executor, n):
    """Write to the `ledger` fixture's table through a session or a connection."""
    executor.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})


class _Blocks(list):
    add, get = list.append, list.__getitem__


def read_all(new_source, folder, steps=()):
    """The rows under their numbers. Each step reads a page, and keeps only some of its rows."""
    context = ReadContext(folder, None, _Blocks())
    cursor, total = new_source().start(context)
    rows = []
    for size, kept in [*steps, (total + 1, total)]:
        page = new_source().read(context, cursor, size)
        if kept := min(kept, len(page.rows)):
            rows += [(page.label(index), page.rows[index]) for index in range(kept)]
            cursor = msgspec.json.decode(msgspec.json.encode(page.cursor_after(kept)))
    assert len(rows) == len(dict(rows)) == total
    return dict(rows)


def write_workbook(path, rows=None, **sheets):
    """Save rows as Excel does, with shared strings. No text becomes a formula or a link."""
    options = {"strings_to_formulas": False, "strings_to_urls": False}
    with xlsxwriter.Workbook(path, options) as workbook:
        for name, table in (sheets or {"Sheet1": rows}).items():
            sheet = workbook.add_worksheet(name)
            for number, cells in enumerate(table):
                sheet.write_row(number, 0, cells)
