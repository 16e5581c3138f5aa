"""Real installs into empty environments, so these need the package index."""

import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support.subscriptions import ROOT, Subscriptions, addresses

pytestmark = pytest.mark.timeout(300)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def notices_after_installing(source, folder):
    venv.create(folder / "venv", symlinks=True)
    programs = folder / "venv" / "bin"
    python("-m", "pip", "--python", programs / "python", "install", "--no-compile", source)
    example = Subscriptions(folder, programs=programs)
    example.script("seed.py", 10)
    example.command("queue-service", "cron", "--only", "enqueue_subscribers", "--force")
    example.command("queue-cron")
    return example.notified()


def test_a_wheel_built_from_the_sdist_has_every_file_and_runs_the_job(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # sdist, then its wheel
    [wheel] = tmp_path.glob("*.whl")
    wanted = {
        f"{place}/{file.relative_to(ROOT / source)}"
        for source, place in [("queue_service",) * 2, ("alembic", "queue_service/migrations")]
        for file in (ROOT / source).rglob("*.*")
        if file.suffix != ".pyc" and not file.name.startswith(".")
    } | {"queue_service_launcher.py"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
    assert notices_after_installing(wheel, tmp_path) == addresses([5, 10])


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git clone")
def test_an_install_from_a_git_url_runs_the_job(tmp_path):
    assert notices_after_installing(f"git+{ROOT.as_uri()}", tmp_path) == addresses([5, 10])
