from datetime import timedelta

from django.core.files.storage import default_storage
from django.db import transaction
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from members.jobs import import_members, send_mail
from members.models import Member
from queue_service.contrib.django import service


def members(request):
    return render(request, "members.html", {"members": Member.objects.all()[:100]})


@require_POST
@transaction.atomic  # The member and the mail are stored together, or not at all.
def sign_up(request):
    email = request.POST["email"]
    send_mail.enqueue(email, "Welcome!")
    Member.objects.create(email=email, paid_until=timezone.localdate() + timedelta(days=30))
    return redirect("/")


@require_POST
def start_import(request):
    path = default_storage.path(default_storage.save("members.csv", request.FILES["file"]))
    batch = service.batch("Import members", redirect="/").add_operation(import_members, path)
    return redirect(service.progress_url(batch.start()))
