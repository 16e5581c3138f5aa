"""Runs the command in each file of deploy/, and shows the file to its validator."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from queue_service import Schedule
from tests.support.site import BIN
from tests.support.subscriptions import ROOT

DEPLOY = ROOT / "deploy"
MANIFESTS = ["kubernetes/cronjob.yaml", "kubernetes/deployment.yaml"]
APP = """
    @service.cron(every=3600)
    def hook():
        note("hook")
        work.queue.create_item("from the hook")

    @service.worker("q")
    def work(data):
        note(data)
"""


@pytest.fixture
def read(tmp_path):
    """Returns a file's text, with the paths of this test's site and environment."""

    def read(name):
        text = (DEPLOY / name).read_text()
        return text.replace("/srv/site", str(tmp_path)).replace("/srv/venv", str(BIN.parent))

    return read


def validator(name):
    if not (found := shutil.which(name)):
        give_up = pytest.fail if os.environ.get("QS_TEST_REQUIRE_ALL") else pytest.skip
        give_up(f"{name} is not installed")
    return found


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    return done.returncode, done.stdout + done.stderr


def pod(manifest):
    spec = yaml.safe_load(manifest)["spec"]
    return spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"]


def command_in(name, text):
    if name.endswith(".service"):
        return shlex.split(re.search(r"^ExecStart=(.+)", text, re.MULTILINE)[1])
    if name == "Dockerfile":
        return json.loads(re.search(r"^CMD (.+)", text, re.MULTILINE)[1])
    if name == "compose.yaml":
        return yaml.safe_load(text)["services"]["runner"]["command"]
    return pod(text)["containers"][0]["command"]


def test_the_lines_of_the_crontab_run_silently_in_an_empty_environment(site, queue, read):
    site.write(APP)
    lines = re.findall(r"^((?:[\d*/,-]+ +){5})(.+)", read("crontab"), re.MULTILINE)
    [main_cron, queue_cron] = [command for schedule, command in lines if Schedule(schedule)]

    assert run("env", "-i", "/bin/sh", "-c", main_cron, cwd="/") == (0, "")
    assert site.notes() == ["hook", "from the hook"]
    queue.create_item("later")
    assert run("env", "-i", "/bin/sh", "-c", queue_cron, cwd="/") == (0, "")
    assert site.notes() == ["hook", "from the hook", "later"]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    "name",
    [
        *("systemd/queue-service.service", "systemd/queue-service-cron@.service"),
        *("Dockerfile", "compose.yaml", *MANIFESTS),
    ],
)
def test_the_command_in_a_file_runs_hooks_and_queues_and_ends_cleanly(site, read, name):
    site.write(APP)
    command = command_in(name, read(name))
    app = re.search(r"QUEUE_SERVICE_APP=(\S+)", read("Dockerfile"))[1]
    environment = {} if name.startswith("systemd") else {"QUEUE_SERVICE_APP": app}
    process = site.start(*command, app=False, env=environment)
    assert site.wait_for_notes(2) == ["hook", "from the hook"]
    if "run" in command:
        process.send_signal(signal.SIGTERM)
    assert site.finish(process).returncode == 0


@pytest.mark.parametrize("name", ["systemd/queue-service.service", "compose.yaml", MANIFESTS[1]])
def test_a_daemon_is_not_killed_before_it_can_put_its_items_back(read, name):
    command = command_in(name, read(name))
    setting = r"(?:TimeoutStopSec=|stop_grace_period: |terminationGracePeriodSeconds: )(\d+)"
    assert int(re.search(setting, read(name))[1]) > int(command[command.index("--grace") + 1]) + 10


@pytest.mark.only("sqlite")
def test_a_slow_item_under_a_timer_holds_up_no_hook(site, queue, read):
    """A timer does not start a unit that is still running, so each run needs a unit of its own."""
    starter = command_in(".service", read("systemd/queue-service-cron.service"))
    assert starter[:3] == ["systemctl", "start", "--no-block"]
    unit = starter[3].replace("@${INVOCATION_ID}.", "@.")
    assert yaml.safe_load(read(MANIFESTS[0]))["spec"]["concurrencyPolicy"] == "Allow"

    site.write("""
        service.cron(name="hook")(lambda: note("hook"))
        service.worker("q")(lambda data: (note(data), wait_for("never")))
    """)
    queue.create_item("slow")
    for notes in (["hook", "slow"], ["hook", "slow", "hook"]):
        site.start(*command_in(unit, read(f"systemd/{unit}")), app=False)
        assert site.wait_for_notes(len(notes)) == notes


def test_systemd_accepts_the_units(read, tmp_path):
    units = [tmp_path / unit.name for unit in (DEPLOY / "systemd").iterdir()]
    for unit in units:
        unit.write_text(read(f"systemd/{unit.name}"))
    code, said = run(validator("systemd-analyze"), "verify", *units)
    assert (code, [line for line in said.splitlines() if "queue-service" in line]) == (0, [])


def test_compose_accepts_its_file_only_with_a_password():
    command = [validator("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--quiet"]
    bare = {"PATH": os.defpath}
    assert run(*command, env=bare | {"POSTGRES_PASSWORD": "for the test"}) == (0, "")
    code, said = run(*command, env=bare)
    assert code != 0
    assert "choose a password" in said


def test_the_manifests_fit_the_schemas_of_kubernetes():
    code, said = run(BIN / "kubernetes-validate", "--strict", *MANIFESTS, cwd=DEPLOY)
    assert (code, said.count(" passed ")) == (0, len(MANIFESTS)), said


def test_what_the_dockerfile_copies_is_enough_to_build_the_package(tmp_path):
    for line in re.findall(r"^COPY (.+)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE):
        *patterns, place = line.split()
        target = tmp_path / place.lstrip("/")
        target.mkdir(parents=True, exist_ok=True)
        for source in (found for pattern in patterns for found in ROOT.glob(pattern)):
            if source.is_dir():
                shutil.copytree(source, target, dirs_exist_ok=True)
            else:
                shutil.copy(source, target)
    code, said = run(sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path / "src")
    assert code == 0, said
    assert (tmp_path / "srv/site/jobs.py").is_file()


def test_the_app_never_runs_as_root(read):
    assert re.search(r"^USER [1-9]\d*$", read("Dockerfile"), re.MULTILINE)
    for unit in (DEPLOY / "systemd").glob("*.service"):
        text = unit.read_text()
        assert "\nUser=site\n" in text or command_in(unit.name, text)[0] == "systemctl"
    for name in MANIFESTS:
        assert pod(read(name))["securityContext"]["runAsNonRoot"]
