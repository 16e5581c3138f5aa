import os
import secrets
from datetime import date, timedelta
from pathlib import Path

from extensions import db, service
from flask import Blueprint, Flask, current_app, redirect, render_template_string, request
from jobs import import_members, send_mail
from models import Member
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from queue_service import web

PAGE = """<!doctype html><title>Members</title>
<form method="post" action="/members">
  <input name="email" type="email"> <button>Sign up</button>
</form>
<form method="post" action="/import" enctype="multipart/form-data">
  <input name="file" type="file"> <button>Import</button>
</form>
{% for m in members %}<p>{{ m.email }}: {{ "active" if m.has_access else "ended" }}</p>{% endfor %}
"""

pages = Blueprint("pages", __name__)


@pages.get("/")
def members():
    return render_template_string(PAGE, members=db.session.scalars(db.select(Member).limit(100)))


@pages.post("/members")
def sign_up():
    member = Member(email=request.form["email"], paid_until=date.today() + timedelta(days=30))
    send_mail.using(connection=db.session).enqueue(member.email, "Welcome!")
    db.session.add(member)
    db.session.commit()  # The member and the mail are stored together, or not at all.
    return redirect("/", 303)


@pages.post("/import")
def start_import():
    path = Path(current_app.instance_path, f"{secrets.token_hex()}.csv")
    request.files["file"].save(path)
    batch = service.batch("Import members", redirect="/").add_operation(import_members, path)
    return redirect("/queues" + web.progress_path(service, batch.start()), 303)


def create_app(database_url=None, instance_path=None):
    app = Flask(__name__, instance_path=instance_path)
    default = os.environ.get("SITE_DATABASE_URL", "sqlite:///site.db")
    app.config["SQLALCHEMY_DATABASE_URI"] = database_url or default
    os.makedirs(app.instance_path, exist_ok=True)
    app.register_blueprint(pages)
    token = os.environ.get("DASHBOARD_TOKEN") or secrets.token_urlsafe()

    db.init_app(app)
    service.init_app(app, db)
    app.wsgi_app = DispatcherMiddleware(
        app.wsgi_app, {"/queues": web.create_app(service, token=token)}
    )

    with app.app_context():
        db.create_all()
    return app
