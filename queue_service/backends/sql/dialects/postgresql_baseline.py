"""Notes how a PostgreSQL connection was set up, so that each worker can get it that way."""

import re
from typing import NamedTuple

from queue_service.backends.sql.engines import customisations
from queue_service.backends.sql.links import Link

#: In milliseconds.
LONGEST_TIMEOUT = 2**31 - 1
_BASELINE = (
    "SELECT current_setting('role'), current_setting('search_path'),"
    " current_setting('application_name'),"
    " (SELECT setting::bigint FROM pg_settings WHERE name = 'statement_timeout'),"
    " current_setting('server_version_num')::int >= 140000 AND version() ~ 'linux',"
    " array_to_string(ARRAY(SELECT format('; SELECT set_config(%L, %L, false)', name, setting)"
    " FROM pg_settings WHERE source = 'session' AND name !~ '^transaction_'), ''),"
    " format('; SET role = %L', current_setting('role'))"
)
_RESET = (
    "; RESET SESSION AUTHORIZATION; RESET ALL; UNLISTEN *; DISCARD TEMP;"
    " SELECT pg_advisory_unlock_all()"
)


class Baseline(NamedTuple):
    """A lent connection as it was before its first borrower."""

    #: The role and the search path.
    home: tuple[str, str]
    application: str
    #: In milliseconds.
    statement_timeout: int
    #: Whether the server can look for a closed socket during a query.
    checks_client: bool
    #: SQL that undoes what a borrower did to the connection.
    reset: str
    #: Whether `reset` loses nothing. It cannot list the custom settings that an app's connect
    #: listener or creator made, and through a pooler it may reach another connection each time.
    can_reset: bool


def read_baseline(link: Link) -> Baseline:
    row = link.execute(_BASELINE).fetchall()[0]
    role, path, application, timeout, checks_client, settings, set_role = row
    has_hooks = set(customisations(link.engine)) - {"connect_args"}
    return Baseline(
        (role, path),
        re.sub(r"[^\w .:/-]", "?", application, flags=re.ASCII)[:40],
        timeout or LONGEST_TIMEOUT,
        checks_client,
        _RESET + settings + set_role * (role != "none"),
        can_reset=link.settings == "direct" and not has_hooks,
    )
