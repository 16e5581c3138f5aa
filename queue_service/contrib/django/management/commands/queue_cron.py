from queue_service.contrib.django.management.base import ForwardingCommand


class Command(ForwardingCommand):
    help = "Drain the queues and batches."
    target = "queue_service.cli.run:queue_cron"
