import asyncio
import os
import secrets
from contextlib import asynccontextmanager
from datetime import date, timedelta
from html import escape
from typing import Annotated

from a2wsgi import WSGIMiddleware
from fastapi import FastAPI, Form, UploadFile
from fastapi.responses import HTMLResponse, RedirectResponse
from jobs import import_members, send_mail, service
from models import FOLDER, Member, Session, create_tables, engine
from sqlalchemy import select

from queue_service import web

PAGE = """<!doctype html><title>Members</title>
<form method="post" action="/members">
  <input name="email" type="email"> <button>Sign up</button>
</form>
<form method="post" action="/import" enctype="multipart/form-data">
  <input name="file" type="file"> <button>Import</button>
</form>
"""
TOKEN = os.environ.get("DASHBOARD_TOKEN") or secrets.token_urlsafe()


@asynccontextmanager
async def lifespan(app: FastAPI):
    await create_tables()
    async with service.lifespan():  # The progress page's steps run on this event loop.
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)
app.mount("/queues", WSGIMiddleware(web.create_app(service, token=TOKEN)))


@app.get("/", response_class=HTMLResponse)
async def members():
    async with Session() as session:
        found = await session.scalars(select(Member).limit(100))
        lines = [
            f"<p>{escape(m.email)}: {'active' if m.has_access else 'ended'}</p>" for m in found
        ]
    return PAGE + "\n".join(lines)


@app.post("/members")
async def sign_up(email: Annotated[str, Form()]):
    async with Session.begin() as session:  # The member and the mail commit together.
        await send_mail.using(connection=session).aenqueue(email, "Welcome!")
        session.add(Member(email=email, paid_until=date.today() + timedelta(days=30)))
    return RedirectResponse("/", 303)


@app.post("/import")
async def start_import(file: UploadFile):
    path = FOLDER / f"{secrets.token_hex()}.csv"
    await asyncio.to_thread(path.write_bytes, await file.read())
    batch = service.batch("Import members", redirect="/").add_operation(import_members, path)
    link = await asyncio.to_thread(web.progress_path, service, await batch.astart())
    return RedirectResponse("/queues" + link, 303)
