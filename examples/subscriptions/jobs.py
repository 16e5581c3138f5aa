"""Three times a day, check every subscriber, and tell those whose access has ended.

The site's owner gets a summary of each round. A subscriber who renews gets a reminder three days
before the new period ends.
"""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta

from models import Subscriber
from settings import DATABASE_URL, OUTBOX
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from queue_service import BatchOutcome, Context, Item, QueryRows, QueueService

service = QueueService(DATABASE_URL)
ROUND = "Checking subscriptions"


@dataclass
class Notice:
    email: str
    paid_until: date


@service.cron("0 */8 * * *")
def enqueue_subscribers(session: Session) -> None:
    """The session makes the batch commit together with this tick."""
    if all(batch.done for batch in service.batches() if batch.title == ROUND):  # None piles up.
        service.batch(ROUND, finished=round_ended).add_operation(expiry_round).start()


@service.operation
def expiry_round(context: Context) -> None:
    rows = QueryRows(select(Subscriber.id).where(Subscriber.has_access))
    context.fan_out(rows, check_expiry, data=lambda row: row.id, max_errors=100)


@service.worker("subscriptions", chunk_size=500)
def check_expiry(ids: list[int], session: Session) -> None:
    """The revocations, their notices and the end of these items commit together, or not at all."""
    # The row locks hold back a renewal that arrives between the check and the commit.
    subscribers = session.scalars(
        select(Subscriber).where(Subscriber.id.in_(ids)).with_for_update()
    )
    expired = [each for each in subscribers if each.has_access and each.paid_until < date.today()]
    for subscriber in expired:
        subscriber.has_access = False
    send_notice.queue.create_items(Notice(each.email, each.paid_until) for each in expired)


@service.batch_finished
def round_ended(outcome: BatchOutcome, session: Session) -> None:
    """It runs once, after every check of the round has ended."""
    active = session.scalar(select(func.count()).where(Subscriber.has_access))
    ending = "is complete" if outcome.success else "was stopped"
    send_summary.enqueue(
        f"The round {ending}: {active:,} have access, and {len(outcome.errors):,} checks failed."
    )


@service.task(name="summaries")
def send_summary(item: Item[object], text: str) -> None:
    (OUTBOX / "admin").mkdir(parents=True, exist_ok=True)
    (OUTBOX / "admin" / f"{item.item_id}.txt").write_text(f"{text}\n", "utf-8")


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
