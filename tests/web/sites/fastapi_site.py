from a2wsgi import WSGIMiddleware
from fastapi import FastAPI, Request
from fastapi.responses import RedirectResponse
from jobs import make_service
from starlette.middleware.sessions import SessionMiddleware

from queue_service.web import create_app

app = FastAPI()
app.add_middleware(SessionMiddleware, secret_key="for this test")


@app.get("/sign-in")
def sign_in(request: Request):
    request.session["role"] = "operator"
    return RedirectResponse("/queues/")


def is_operator(request):
    return request.environ["asgi.scope"]["session"].get("role") == "operator"


app.mount("/queues", WSGIMiddleware(create_app(make_service(), authorize=is_operator)))
