"""Three times a day, check every subscriber, and tell those whose access has ended.

A subscriber who renews gets a reminder three days before the new period ends.
"""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta

from models import Subscriber
from settings import DATABASE_URL, OUTBOX
from sqlalchemy import select
from sqlalchemy.orm import Session

from queue_service import Item, QueueService

service = QueueService(DATABASE_URL)


@dataclass
class Notice:
    email: str
    paid_until: date


@service.cron("0 */8 * * *")
def enqueue_subscribers(session: Session) -> None:
    ids = session.scalars(select(Subscriber.id).where(Subscriber.has_access))
    # The key merges a check with one that still waits, so rounds do not pile up.
    check_expiry.queue.create_items(ids, key=lambda number: f"subscriber:{number}")


@service.worker("subscriptions")
def check_expiry(subscriber_id: int, session: Session) -> None:
    """The revocation, its notice and the end of this item commit together, or not at all."""
    # The row lock holds back a renewal that arrives between the check and the commit.
    subscriber = session.get(Subscriber, subscriber_id, with_for_update=True)
    if subscriber and subscriber.has_access and subscriber.paid_until < date.today():
        subscriber.has_access = False
        send_notice.queue.create_item(Notice(subscriber.email, subscriber.paid_until))


@service.worker("notices")
def send_notice(notice: Notice, item: Item[Notice]) -> None:
    """Mail is outside the database, so a crash can repeat this. The item's id makes that safe."""
    OUTBOX.mkdir(exist_ok=True)
    (OUTBOX / f"{item.item_id}.txt").write_text(
        f"Dear {notice.email},\n\nYour subscription ended on {notice.paid_until}.\n", "utf-8"
    )


def renew(session: Session, subscriber: Subscriber, paid_until: date) -> None:
    """The site calls this when it is paid. The reminder moves only if the session commits."""
    subscriber.paid_until, subscriber.has_access = paid_until, True
    moment = datetime.combine(paid_until - timedelta(days=3), time(9), UTC)
    key = f"subscriber:{subscriber.id}"
    remind.using(at=moment, key=key, replace=True, connection=session).enqueue(subscriber.id)


@service.task(name="reminders")
def remind(session: Session, item: Item[object], subscriber_id: int) -> None:
    if subscriber := session.get(Subscriber, subscriber_id):
        text = f"Dear {subscriber.email},\n\nYour subscription ends on {subscriber.paid_until}.\n"
        OUTBOX.mkdir(exist_ok=True)
        (OUTBOX / f"{item.item_id}.txt").write_text(text, "utf-8")
