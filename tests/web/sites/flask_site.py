from flask import Flask, redirect, session
from jobs import make_service
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from queue_service.web import create_app

app = Flask(__name__)
app.secret_key = "for this test"


@app.get("/sign-in")
def sign_in():
    session["role"] = "operator"
    return redirect("/queues/")


def is_operator(request):
    with app.request_context(request.environ):
        return session.get("role") == "operator"


dashboard = create_app(make_service(), authorize=is_operator)
app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/queues": dashboard})
