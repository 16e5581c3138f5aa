"""What the site does in the background."""

import asyncio
from datetime import date
from pathlib import Path

from models import FOLDER, Member, engine
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from queue_service import Context, CsvRows, Fail, Item, QueueService

service = QueueService(engine)


@service.task
async def send_mail(item: Item[object], address: str, text: str) -> None:
    """Mail is outside the database, so a crash can repeat this. The item's id makes that safe."""
    mail = FOLDER / "outbox" / f"{item.item_id}.txt"
    mail.parent.mkdir(exist_ok=True)
    await asyncio.to_thread(mail.write_text, f"To: {address}\n\n{text}\n", "utf-8")


@service.cron("0 */8 * * *")
async def enqueue_members(session: AsyncSession) -> None:
    ids = await session.scalars(select(Member.id).where(Member.has_access))
    await check_expiry.queue.acreate_items(ids, key=lambda number: f"member:{number}")


@service.worker("subscriptions")
async def check_expiry(member_id: int, session: AsyncSession) -> None:
    """The revocation, its mail and the end of this item commit together, or not at all."""
    member = await session.get(Member, member_id, with_for_update=True)
    if member and member.has_access and member.paid_until < date.today():
        member.has_access = False
        await send_mail.aenqueue(member.email, "Your access has ended.")


@service.operation
async def import_members(context: Context, session: AsyncSession, path: Path) -> None:
    def add_member(row: dict[str, str]) -> None:
        try:
            paid_until = date.fromisoformat(row["paid_until"])
        except ValueError:
            raise Fail("Write paid_until like 2027-12-31.") from None
        session.add(Member(email=row["email"], paid_until=paid_until))

    await context.aeach(CsvRows(path, columns=["email", "paid_until"]), add_member, max_errors=100)
