from django.db import models


class Member(models.Model):
    email = models.EmailField(unique=True)
    paid_until = models.DateField()
    has_access = models.BooleanField(default=True)
