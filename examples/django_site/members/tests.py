import re
from tempfile import TemporaryDirectory

from django.conf import settings
from django.core import mail
from django.db import IntegrityError
from django.test import TestCase

from queue_service.contrib.django import service
from queue_service.testing import Harness


def mails():
    return [(*message.to, message.body) for message in mail.outbox]


class SiteTests(TestCase):
    def setUp(self):
        self.queues = self.enterContext(Harness(service))
        self.enterContext(self.settings(MEDIA_ROOT=self.enterContext(TemporaryDirectory())))

    def import_file(self):
        """Upload members.csv, and do what the progress page's script does."""
        with open(settings.BASE_DIR / "members.csv", "rb") as file:
            link = self.client.post("/import", {"file": file})["Location"]
        csrf = re.search('name="csrf" value="(.+?)"', self.client.get(link).text)[1]
        while not service.batches()[0].done:
            assert self.client.post(link, {"csrf": csrf}).status_code == 200
        return self.client.get(link)

    def test_only_a_sign_up_that_is_stored_gets_a_mail(self):
        form = {"email": "member1@example.org"}
        self.client.post("/members", form)
        with self.assertLogs("django.request"), self.assertRaisesMessage(IntegrityError, "email"):
            self.client.post("/members", form)
        self.queues.drain()
        assert mails() == [("member1@example.org", "Welcome!")]

    def test_the_progress_page_imports_the_good_rows_and_names_the_bad_one(self):
        self.assertContains(self.import_file(), "Row 4")
        self.assertContains(self.client.get("/"), "active", count=2)

    def test_a_lapsed_member_loses_access_and_is_told_once(self):
        self.import_file()
        for _ in range(2):
            self.queues.run_hooks(force=True)
            self.queues.drain()
        self.assertContains(self.client.get("/"), "member2@example.org: ended")
        assert mails() == [("member2@example.org", "Your access has ended.")]
