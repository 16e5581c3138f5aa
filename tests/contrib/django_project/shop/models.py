import uuid

from django.db import models


class Member(models.Model):
    name = models.CharField(max_length=50, unique=True)
    credit = models.IntegerField(default=0)
    details = models.JSONField(null=True)
    joined = models.DateTimeField(null=True)


class Order(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    member = models.ForeignKey(Member, models.CASCADE)


class Seat(models.Model):
    pk = models.CompositePrimaryKey("day", "number")
    day = models.DateField()
    number = models.IntegerField()
