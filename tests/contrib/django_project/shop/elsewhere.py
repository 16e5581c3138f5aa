"""Nothing imports this module of tasks."""

from django.tasks import task


@task(backend="dummy")
def hidden():
    return "found"
