from flask_sqlalchemy import SQLAlchemy

from queue_service.contrib.flask import FlaskService

db = SQLAlchemy()
service = FlaskService()
