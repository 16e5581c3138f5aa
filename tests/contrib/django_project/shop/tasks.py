"""Tasks of django.tasks, which Django 5 does not have."""

import asyncio

import django

from shop.jobs import script
from shop.models import Member

if django.VERSION >= (6,):
    from django.tasks import task

    @task
    def echo(*args, **kwargs):
        return [args, kwargs]

    @task(takes_context=True)
    def scripted(context):
        return script.run(context)

    @task(priority=2, queue_name="emails")
    async def count_members():
        return await Member.objects.acount(), id(asyncio.get_running_loop())
