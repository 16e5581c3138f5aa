"""Finds the user's service from `--app`, `--database` and `--chdir`."""

import importlib
import os
import re
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from queue_service.errors import QueueServiceError, SetupError
from queue_service.service import QueueService
from queue_service.tracebacks import describe, headline

_FORMS = "pkg.module[:name] or path/file.py[:name]"


@dataclass
class Locator:
    app: str | None = None
    database: str | None = None
    chdir: str | None = None
    #: Whether `app` came from the environment, in which case `--database` overrides it.
    app_is_default: bool = False
    #: The services of apps that a framework's own command has imported already, by name.
    loaded: dict[str, QueueService] = field(default_factory=dict)
    _service: QueueService | None = None

    @property
    def has_app(self) -> bool:
        return bool(self.app) and not (self.database and self.app_is_default)

    def service(self, *, needs_app: bool = False, may_create: bool = False) -> QueueService:
        if self._service is None:
            service = self._find(needs_app)
            service.database.require_usable()
            if not may_create:
                for backend in service.registry.backends:
                    backend.refuse_new_relative_file()
            self._service = service
        return self._service

    def close(self) -> None:
        if self._service:
            self._service.close()

    def _find(self, needs_app: bool) -> QueueService:
        if self.chdir:
            try:
                os.chdir(self.chdir)
            except OSError as error:
                raise SetupError(f"Cannot change to {self.chdir}: {error.strerror}.") from None
        if self.app and self.has_app:
            if self.database:
                raise SetupError("Both --app and --database are given. The app names its database.")
            return self.loaded.get(self.app) or _load(self.app)
        if self.database and not needs_app:
            return QueueService(self.database)
        other = "" if needs_app else ", or give --database URL"
        raise SetupError(f"No app is named. Give --app {_FORMS}, set QUEUE_SERVICE_APP{other}.")


def _load(app: str) -> QueueService:
    named = re.fullmatch(r"(.+?):((?!\d)\w+(?:\(.*\))?)", app)
    target, name = named.groups() if named else (app, "")
    if "://" in app:
        raise SetupError(f"--app is a URL. Give that as --database, or name the app as {_FORMS}.")
    module = _import(target)
    if name:
        found = getattr(module, name, None)
        if not isinstance(found, QueueService):
            found = _service_of_flask_app(module, name)
        if found is None:
            raise SetupError(f"{target} has no QueueService called {name!r}. Check the name.")
        return found
    services = {id(value): key for key, value in vars(module).items() if _is_service(value)}
    lacks_app = all(getattr(module, key).database.refusal for key in services.values())
    if lacks_app and (found := _service_of_flask_app(module, "")):
        return found
    if len(services) != 1:
        names = ", ".join(services.values())
        raise SetupError(
            f"{target} has several services ({names}). Name one, as in {target}:NAME."
            if services
            else f"{target} has no QueueService at its top level. Name the module that has one."
        )
    service: QueueService = getattr(module, *services.values())
    return service


def _service_of_flask_app(module: ModuleType, name: str) -> QueueService | None:
    """Find the app, or call its factory, as `flask --app` does. None if there is no Flask app."""
    if "flask" not in sys.modules:
        return None
    from flask.cli import NoAppException, find_app_by_string, find_best_app

    try:
        app = find_app_by_string(module, name) if name else find_best_app(module)
    except NoAppException as error:
        if hasattr(module, name.partition("(")[0]):
            raise SetupError(f"{name} is neither a QueueService nor a Flask app: {error}") from None
        return None
    except (Exception, SystemExit) as error:
        raise SetupError(f"Making the app failed:\n{describe(error)}") from None
    if not isinstance(service := app.extensions.get("queue_service"), QueueService):
        raise SetupError(
            f"The Flask app of {module.__name__} has no QueueService. Call service.init_app(app,"
            " db) where the app is made, or name the module that has the service."
        )
    return service


def _is_service(value: object) -> bool:
    return issubclass(type(value), QueueService)  # isinstance would evaluate a lazy proxy.


def _import(target: str) -> ModuleType:
    path = None
    if target.endswith(".py") or os.sep in target:
        path = Path(target).resolve()
        root, name = _module_at(path)
    else:
        root, name = Path.cwd(), target
    sys.path.insert(0, str(root))
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise SetupError(
                f"There is no module {name!r} in {root} or among the installed packages."
                f" Give --app as {_FORMS}, or use --chdir."
            ) from None
        raise SetupError(f"Importing {target} failed{_place_and_cause(error)}") from None
    if path and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise SetupError(f"{target} has the name of another module, {name!r}. Rename the file.")
    return module


def _module_at(path: Path) -> tuple[Path, str]:
    """The name under which the app imports this file itself, so that it runs only once."""
    if not path.is_file() or path.suffix != ".py" or "." in path.stem:
        raise SetupError(
            f"{path} is not a Python file that can be imported. Give --app as {_FORMS}."
        )
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts)


def _place_and_cause(error: BaseException) -> str:
    """The place is the last line of the app's own code that the error passed through."""
    if isinstance(error, SyntaxError):
        return f" at {error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    cause = error if isinstance(error, QueueServiceError) else headline(describe(error))
    return f"{place}: {cause}"
