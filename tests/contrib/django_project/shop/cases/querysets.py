from datetime import date
from functools import partial

from django.db.models import Count, F, Window
from django.db.models.functions import RowNumber
from django.test import TestCase

from shop import jobs
from shop.cases.base import InHarness
from shop.models import Member, Order, Seat


def fan_out(context, rows, **options):
    context.fan_out(rows, jobs.see, **options)


class Rows(InHarness, TestCase):
    @classmethod
    def setUpTestData(cls):
        Member.objects.bulk_create(Member(name=f"m{n}", credit=n % 2) for n in range(45))
        Order.objects.bulk_create(Order(member=m) for m in [*Member.objects.all()] * 3)
        Seat.objects.bulk_create(Seat(day=date(2027, 1, 1 + n % 4), number=n) for n in range(30))

    def read(self, rows, function=None):
        seen = []
        progress = self.run_step(lambda context: context.each(rows, function or seen.append))
        return progress, seen

    def test_each_kind_of_row_comes_once_in_the_order_of_its_key(self):
        members = Member.objects
        for rows in (
            members.order_by("-name"),
            members.none(),
            members.filter(order__isnull=False).distinct().values_list("pk"),
            members.annotate(orders=Count("order")),
            members.select_for_update().prefetch_related("order_set").only("name"),
            members.annotate(orders=Count("order")).values("name", "orders"),
            members.values(),
            members.values_list(),
            members.values_list("name", "credit"),
            members.values_list("name", "credit", named=True),
            members.values_list("credit", flat=True),
            Order.objects.select_related("member"),
            Order.objects.values_list("pk", flat=True),
            Seat.objects.all(),
            Seat.objects.values("number"),
        ):
            progress, seen = self.read(rows)
            expected = list(rows.order_by("pk"))
            assert (progress.state, seen) == ("succeeded", expected), progress.error
            assert list(map(type, seen)) == list(map(type, expected))

    def test_no_way_of_ordering_loses_rows(self):
        members = Member.objects
        for rows in (
            members,
            members.reverse(),
            members.order_by("name").reverse().reverse(),
            members.order_by("?"),
            members.extra(order_by=["-name"]),
        ):
            assert self.read(rows)[1] == [*members.order_by("pk")]

    def test_a_fan_out_enqueues_each_row_once(self):
        names = Member.objects.values_list("name", flat=True)
        for rows, data in (
            (Member.objects.values("name").reverse(), None),
            (names.order_by("-name"), lambda name: {"name": name}),
            (Member.objects.prefetch_related("order_set"), lambda member: {"name": member.name}),
        ):
            jobs.script.seen = []
            progress = self.run_step(partial(fan_out, rows=rows, data=data))
            assert (progress.state, sorted(jobs.script.seen)) == ("succeeded", sorted(names))
        assert "Give data=" in self.run_step(partial(fan_out, rows=Member.objects.all())).error

    def test_an_object_that_a_join_repeats_comes_once(self):
        assert self.read(Member.objects.filter(order__isnull=False))[1] == [*Member.objects.all()]

    def test_rows_may_leave_the_query_as_it_runs(self):
        def credit(member):
            member.credit += 10
            member.save()

        self.read(Member.objects.filter(credit=0), credit)
        assert sorted(Member.objects.values_list("credit", flat=True)) == [1] * 22 + [10] * 23

    def test_what_cannot_be_read_in_pages_is_refused(self):
        members = Member.objects.all()
        for rows, words in (
            (members[:5], "slice"),
            (members.union(members), "union"),
            (members.annotate(n=Window(RowNumber(), order_by="name")), "window"),
            (members.values("name", "order"), "one row for each"),
            (members.annotate(ordered=F("order")), "one row for each"),
            (members.values("credit").distinct(), "one row for each"),
            (members.values("credit").annotate(n=Count("id")), "one row for each"),
        ):
            progress, seen = self.read(rows)
            assert (words in progress.error, seen) == (True, []), progress.error
