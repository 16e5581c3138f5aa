"""What the site does in the background."""

from datetime import date
from pathlib import Path

from extensions import db, service
from flask import current_app
from models import Member
from sqlalchemy.orm import Session

from queue_service import Context, CsvRows, Fail, Item


@service.task
def send_mail(item: Item[object], address: str, text: str) -> None:
    """Mail is outside the database, so a crash can repeat this. The item's id makes that safe."""
    outbox = Path(current_app.instance_path, "outbox")
    outbox.mkdir(exist_ok=True)
    (outbox / f"{item.item_id}.txt").write_text(f"To: {address}\n\n{text}\n", "utf-8")


@service.cron("0 */8 * * *")
def enqueue_members(session: Session) -> None:
    ids = db.session.scalars(db.select(Member.id).where(Member.has_access))
    check_expiry.queue.create_items(ids, key=lambda number: f"member:{number}")


@service.worker("subscriptions")
def check_expiry(member_id: int, session: Session) -> None:
    """`db.session` is `session`, so the revocation, its mail and the item's end commit together."""
    member = db.session.get(Member, member_id, with_for_update=True)
    if member and member.has_access and member.paid_until < date.today():
        member.has_access = False
        send_mail.enqueue(member.email, "Your access has ended.")


@service.operation
def import_members(context: Context, path: Path) -> None:
    def add_member(row: dict[str, str]) -> None:
        try:
            paid_until = date.fromisoformat(row["paid_until"])
        except ValueError:
            raise Fail("Write paid_until like 2027-12-31.") from None
        db.session.add(Member(email=row["email"], paid_until=paid_until))

    context.each(CsvRows(path, columns=["email", "paid_until"]), add_member, max_errors=100)
