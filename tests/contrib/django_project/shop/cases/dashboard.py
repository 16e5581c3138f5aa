import re
from urllib.parse import unquote

from django.contrib.auth.models import User
from django.test import Client, TestCase, TransactionTestCase

from queue_service.contrib.django import service
from shop import jobs
from shop.cases.base import IN_MEMORY, InHarness, WithRunner, add, names

ROOT = "/b%C3%BCro/queues/"


def csrf(page):
    return {"csrf": re.search('name="csrf" value="(.+?)"', page.text)[1]}


class Cases:
    def test_only_a_superuser_or_the_token_is_admitted(self):
        assert self.client.get(ROOT).status_code == 401
        assert self.client.get(ROOT + "health").status_code in (200, 503)
        bearer = {"Authorization": "Bearer for-prometheus"}
        assert self.client.get(ROOT + "metrics", headers=bearer).status_code == 200
        for kind, status in (("is_staff", 401), ("is_superuser", 200)):
            self.client.force_login(User.objects.create(username=kind, **{kind: True}))
            assert self.client.get(ROOT).status_code == status

    def test_its_forms_and_files_work_below_the_prefix(self):
        client = Client(enforce_csrf_checks=True)
        client.force_login(User.objects.create(username="operator", is_superuser=True))
        jobs.plain.enqueue()
        page = client.get(ROOT + "queue?name=plain")
        style = client.get(re.search(r'href="([^"]+style\.css[^"]*)"', page.text)[1])
        assert style["Content-Type"].startswith("text/css")
        assert client.post(ROOT + "pause?name=plain").status_code == 403
        answer = client.post(ROOT + "pause?name=plain", csrf(page))
        assert unquote(answer["Location"]).startswith("/büro/queues/")
        assert jobs.plain.queue.stats().paused

    def test_a_visitor_with_the_link_runs_their_own_batch_and_no_other(self):
        jobs.script.run = lambda context: context.each(["a", "b"], add)
        batch = service.batch("Import", redirect="/done").add_operation(jobs.step)
        mine, other = batch.start(), batch.start()
        link = service.progress_url(mine)
        form = csrf(self.client.get(link))
        while not service.batch_progress(mine).done:
            assert self.client.post(link, form).status_code == 200
        assert (self.client.get(link)["Location"], names()) == ("/done", ["a", "b"])
        assert self.client.get(link.replace(f"/{mine}/", f"/{other}/")).status_code == 404

    async def test_it_works_under_asgi(self):
        user = await User.objects.acreate(username="operator", is_superuser=True)
        await self.async_client.aforce_login(user)
        await jobs.plain.aenqueue()
        page = await self.async_client.get("/queues/queue?name=plain")
        answer = await self.async_client.post("/queues/pause?name=plain", csrf(page))
        assert answer.status_code == 303


class RolledBack(Cases, InHarness, TestCase):
    pass


if not IN_MEMORY:

    class Real(Cases, WithRunner, TransactionTestCase):
        pass
