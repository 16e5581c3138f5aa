from queue_service.contrib.django.management.base import ForwardingCommand


class Command(ForwardingCommand):
    help = "Run, inspect and repair the queues."
    target = "queue_service.cli.main:main"
