import os
from datetime import date
from pathlib import Path

from sqlalchemy import String
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

FOLDER = Path(os.environ.get("SITE_FOLDER", Path(__file__).resolve().with_name("instance")))
FOLDER.mkdir(exist_ok=True)

engine = create_async_engine(
    os.environ.get("SITE_DATABASE_URL", f"sqlite+aiosqlite:///{FOLDER}/site.db")
)
Session = async_sessionmaker(engine, expire_on_commit=False)


class Base(DeclarativeBase):
    pass


class Member(Base):
    __tablename__ = "members"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(String(254), unique=True)
    paid_until: Mapped[date]
    has_access: Mapped[bool] = mapped_column(default=True)


async def create_tables() -> None:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
