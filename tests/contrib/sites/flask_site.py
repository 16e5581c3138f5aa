import sys

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from probes import TICK, URL, has, note, reach
from sqlalchemy.orm import Mapped, mapped_column

from queue_service.contrib.flask import FlaskService

db, service = SQLAlchemy(), FlaskService()


class Ledger(db.Model):
    n: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


def credit(n):
    reach("before", n)
    db.session.add(Ledger(n=n))
    echo.queue.create_item(n + 1000)
    db.session.commit()
    reach("after", n)


@service.worker("credit", backoff=0)
def credit_one(n: int, session):
    credit(n)


@service.worker("echo", backoff=0)
def echo(n: int, session):
    db.session.add(Ledger(n=n))


@service.cron("@yearly")
def credit_tick(session):
    credit(TICK)


@service.operation
def credit_rows(context, numbers: list[int]):
    context.each(numbers, credit)


if has("beat"):

    @service.cron(every=0.2)
    def beat():
        Ledger.query.count()
        note("beat")


def create_app():
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = URL
    db.init_app(app)
    service.init_app(app, db)
    return app


if __name__ == "__main__":
    with create_app().app_context():
        number = int(sys.argv[1])
        db.session.add(Ledger(n=number))
        echo.queue.create_item(number, connection=db.session)
        db.session.rollback() if number < 0 else db.session.commit()
