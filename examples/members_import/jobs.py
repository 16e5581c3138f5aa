"""Imports members from a CSV file or an Excel workbook. Run this file to create the table."""

import os
from pathlib import Path

from sqlalchemy import String, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from queue_service import BatchOutcome, Context, CsvRows, Fail, QueueService, XlsxRows

HERE = Path(__file__).resolve().parent
engine = create_engine(os.environ.get("SITE_DATABASE_URL", f"sqlite:///{HERE / 'site.db'}"))
service = QueueService(engine)


class Base(DeclarativeBase):
    pass


class Member(Base):
    __tablename__ = "members"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(String(254), unique=True)
    postcode: Mapped[str] = mapped_column(String(20))


@service.operation
def import_members(context: Context, path: Path, max_errors: int = 100) -> None:
    def add_member(row: dict[str, str]) -> None:
        email = row["email"].strip().lower()
        if "@" not in email:
            raise Fail(f"{row['email']!r} is not an email address.")
        if context.session.scalar(select(Member.id).filter_by(email=email)):
            raise Fail(f"{email} is a member already.")
        context.session.add(Member(email=email, postcode=row["postcode"]))

    rows = XlsxRows if path.suffix.lower() == ".xlsx" else CsvRows
    context.each(rows(path, columns=["email", "postcode"]), add_member, max_errors=max_errors)


@service.batch_finished
def report(outcome: BatchOutcome) -> None:
    ending = "finished" if outcome.success else "stopped"
    print(f"The import {ending}. Rows left out: {len(outcome.errors)}.")


if __name__ == "__main__":
    Base.metadata.create_all(engine)
