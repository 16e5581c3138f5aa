from jobs import make_service

service = make_service()
