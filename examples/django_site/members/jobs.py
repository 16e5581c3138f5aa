"""What the site does in the background. Each installed app's `jobs` module is imported."""

from pathlib import Path

from django.core import mail
from django.utils import timezone

from members.models import Member
from queue_service import Context, CsvRows
from queue_service.contrib.django import service


@service.task
def send_mail(address: str, text: str) -> None:
    """Mail is outside the database, so a crash can repeat this."""
    mail.send_mail("Your membership", text, None, [address])


@service.cron("0 */8 * * *", atomic=True)
def enqueue_members() -> None:
    ids = Member.objects.filter(has_access=True).values_list("pk", flat=True)
    check_expiry.queue.create_items(ids.iterator(), key=lambda number: f"member:{number}")


@service.worker("subscriptions", atomic=True, chunk_size=500)
def check_expiry(ids: list[int]) -> None:
    """The revocations, their mails and the end of these items commit together."""
    lapsed = Member.objects.filter(pk__in=ids, has_access=True, paid_until__lt=timezone.localdate())
    for member in lapsed.select_for_update():
        member.has_access = False
        member.save()
        send_mail.enqueue(member.email, "Your access has ended.")


@service.operation
def import_members(context: Context, path: Path) -> None:
    def add_member(row: dict[str, str]) -> None:
        member = Member(email=row["email"], paid_until=row["paid_until"])
        member.full_clean()
        member.save()

    context.each(CsvRows(path, columns=["email", "paid_until"]), add_member, max_errors=100)
