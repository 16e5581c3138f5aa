import asyncio
import sys
from functools import partial

from probes import TICK, URL, has, note, reach
from sqlalchemy import make_url, select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from queue_service import QueueService

url = make_url(URL)
drivers = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "aiomysql"}
name = url.get_backend_name()
engine = create_async_engine(url.set(drivername=f"{name}+{drivers[name]}", query={}))
service = QueueService(engine)


class Base(DeclarativeBase):
    pass


class Ledger(Base):
    __tablename__ = "ledger"
    n: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


async def credit(session, n):
    await asyncio.to_thread(reach, "before", n)
    session.add(Ledger(n=n))
    await echo.queue.acreate_item(n + 1000)
    await session.commit()
    await asyncio.to_thread(reach, "after", n)


@service.worker("credit", backoff=0)
async def credit_one(n: int, session):
    await credit(session, n)


@service.worker("echo", backoff=0)
async def echo(n: int, session):
    session.add(Ledger(n=n))


@service.cron("@yearly")
async def credit_tick(session):
    await credit(session, TICK)


@service.operation
async def credit_rows(context, session, numbers: list[int]):
    await context.aeach(numbers, partial(credit, session))


if has("beat"):

    @service.cron(every=0.2)
    async def beat():
        async with AsyncSession(engine) as session:
            await session.execute(select(Ledger))
        note("beat")


async def view(number):
    async with AsyncSession(engine) as session:
        session.add(Ledger(n=number))
        await echo.queue.acreate_item(number, connection=session)
        await (session.rollback() if number < 0 else session.commit())
    await engine.dispose()


if __name__ == "__main__":
    asyncio.run(view(int(sys.argv[1])))
