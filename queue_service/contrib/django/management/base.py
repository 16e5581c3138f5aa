"""Hands the arguments of a `manage.py` command to one of our own commands."""

import sys
from contextlib import redirect_stderr, redirect_stdout
from pkgutil import resolve_name
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from queue_service.contrib.django.connections import close_before_fork
from queue_service.contrib.django.default import service
from queue_service.errors import SetupError


class _Parser(CommandParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, others = self.parse_known_args(args, namespace)
        options.args = others
        return options


class ForwardingCommand(BaseCommand):
    #: The click command, which is imported only when it is run.
    target: str

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        """Of Django's options, only those remain that ours do not clash with."""
        self._name = f"manage.py {subcommand}"
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        for flag in ("--skip-checks", "--traceback", "--no-color", "--force-color"):
            parser.add_argument(flag, action="store_true")
        return parser

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.run_from_argv([prog_name, subcommand, "--help"])

    def handle(self, *args: str, **options: Any) -> None:
        from queue_service.cli.app import Locator

        try:
            if service.database.needs_one_thread():
                raise SetupError("A command cannot run within the harness. Call its drain().")
        except SetupError as error:
            raise CommandError(str(error), returncode=2) from None
        close_before_fork()
        locator = Locator("queue_service.contrib.django:service")
        stdout, stderr = options.get("stdout", sys.stdout), options.get("stderr", sys.stderr)
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                resolve_name(self.target).main(args, self._name, obj=locator)
        except SystemExit as end:
            if end.code:
                raise
