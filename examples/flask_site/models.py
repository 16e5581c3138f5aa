from datetime import date

from extensions import db
from sqlalchemy import String
from sqlalchemy.orm import Mapped, mapped_column


class Member(db.Model):
    __tablename__ = "members"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(String(254), unique=True)
    paid_until: Mapped[date]
    has_access: Mapped[bool] = mapped_column(default=True)
