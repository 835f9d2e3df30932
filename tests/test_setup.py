"""The `run` script, Quarto and devices, against stand-ins."""

import os
import platform
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from jouleroute import JouleRouteError, devices
from jouleroute.report import quarto

ROOT = Path(__file__).parents[1]
# It runs `-c` code as the Python that it poses as, and only pretends to do anything else.
STAND_IN = """#!{python} -S
import os, platform, shutil, sys
version, system, machine, release = {poses_as!r}
if sys.argv[1] == "-c":
    sys.version_info, sys.platform = version, system.lower()
    platform.system, platform.machine = lambda: system, lambda: machine
    platform.mac_ver = lambda: (release,)
    platform.libc_ver = lambda: ("glibc" if release else "", release)
    exec(sys.argv[2])
elif sys.argv[2] == "venv":
    os.makedirs(sys.argv[-1] + "/bin", exist_ok=True)
    shutil.copy(__file__, sys.argv[-1] + "/bin/python")
elif sys.argv[2] == "pip":
    sys.exit(os.environ.get("PIP_FAILS"))
else:
    print(version, sys.argv[2], os.environ.get("JOULEROUTE_EVIDENCE"))
"""
LINUX = ("Linux", "x86_64", "2.36")


@pytest.fixture
def checkout(tmp_path):
    """A copy of the script, with a PATH that holds no real Python."""
    (tmp_path / "bin").mkdir()
    for name in ("run", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for tool in ("bash", "cat", "cksum", "dirname", "ln", "rm", "tee"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return tmp_path


def pose(path, *poses_as):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(STAND_IN.format(python=Path(sys.executable).resolve(), poses_as=poses_as))
    path.chmod(0o755)


def run(checkout, *arguments, **variables):
    environment = {"PATH": str(checkout / "bin"), **variables}
    command = [checkout / "run", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("system", [LINUX, ("Darwin", "arm64", "14.0")])
def test_a_python_that_suits_is_chosen_and_replaces_a_venv_that_does_not(checkout, system):
    pose(checkout / "bin/python3", (3, 15), *system)
    pose(checkout / ".venv/bin/python", (3, 15), *system)
    pose(checkout / "bin/python3.12", (3, 12), *system)
    assert run(checkout).stdout == "(3, 12) jouleroute None\n"


@pytest.mark.parametrize(
    "poses_as, reason",
    [
        (None, "there is no python3"),
        (((3, 9), *LINUX), "python3: it is Python 3.9"),
        (((3, 15), *LINUX), "python3: it is Python 3.15"),
        (((3, 12), "Darwin", "x86_64", "15.1"), "built for x86_64 on Darwin"),
        (((3, 12), "Darwin", "arm64", "13.7.1"), "macOS 13.7.1"),
        (((3, 12), "Linux", "aarch64", "2.17"), "glibc 2.17"),
        (((3, 12), "Linux", "x86_64", ""), "not glibc"),
    ],
)
def test_with_no_wheel_it_says_what_is_missing(checkout, poses_as, reason):
    if poses_as:
        pose(checkout / "bin/python3", *poses_as)
    result = run(checkout)
    assert result.returncode == 1 and reason in result.stderr
    assert not (checkout / ".venv").exists()


def test_a_failed_install_removes_a_new_venv_and_keeps_one_that_worked(checkout):
    pose(checkout / "bin/python3", (3, 11), *LINUX)
    failed = run(checkout, PIP_FAILS="no space left")
    assert failed.returncode == 1 and "no space left" in failed.stderr
    assert not (checkout / ".venv").exists()
    assert run(checkout).returncode == 0
    assert run(checkout, "test", PIP_FAILS="no space left").returncode == 1
    assert run(checkout, PIP_FAILS="pip is not needed again").returncode == 0


def test_on_a_mac_the_venv_is_moved_to_where_icloud_does_not_sync(checkout):
    pose(checkout / "bin/python3", (3, 12), "Darwin", "arm64", "15.1")
    assert run(checkout).returncode == 0  # a plain folder, which iCloud would sync
    assert run(checkout, OSTYPE="darwin24").returncode == 0
    assert (checkout / ".venv/bin/python").resolve() == checkout / "venv.nosync/bin/python"
    assert run(checkout, OSTYPE="darwin24", PIP_FAILS="pip is not needed again").returncode == 0


def test_the_lab_opens_on_the_published_run_unless_told_otherwise(checkout):
    pose(checkout / "bin/python3", (3, 11), *LINUX)
    assert run(checkout, "install").returncode == 0
    assert run(checkout, "lab").stdout.endswith(f"jupyterlab {checkout}/data/published\n")
    assert run(checkout, "lab", JOULEROUTE_EVIDENCE="mine").stdout.endswith("jupyterlab mine\n")


def test_windows_is_sent_to_wsl(checkout, monkeypatch):
    assert "use WSL" in run(checkout, OSTYPE="msys").stderr
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(JouleRouteError, match="use WSL"):
        devices.hardware("cpu")


def test_a_gpu_on_which_cuda_cannot_start_leaves_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "_gpu_opened_by", None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="driver.*Using the CPU"):
        assert devices.choose_device() == "cpu"
    with pytest.raises(JouleRouteError, match="driver"):
        devices.choose_device("cuda:0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert devices.choose_device() == "cuda"


def test_a_second_gpu_is_the_one_that_is_named_and_waited_for(monkeypatch):
    waited = []
    monkeypatch.setattr(devices, "_gpu_opened_by", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", {"cuda:1": "second"}.get)
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    devices.synchronise(device := devices.choose_device("cuda:1"))
    assert (waited, devices.hardware(device)["gpu"]) == (["cuda:1"], "second")
    with pytest.raises(JouleRouteError, match="no device 'cuda:2'"):
        devices.choose_device("cuda:2")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Put a shell script on a PATH that holds nothing else. The one named `python` is ours."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(quarto, "_install", quarto._install.__wrapped__)

    def program(name, script):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/{name}.calls"\n{script}')
        (tmp_path / name).chmod(0o755)
        return tmp_path / f"{name}.calls"

    return program


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("ValueError: no archive", "ValueError: no archive$"),
        ("Error downloading Quarto: timed out\nValueError: nothing to open", "Quarto: timed out$"),
        (
            "Error downloading Quarto: <urlopen error [SSL: CERTIFICATE_VERIFY_FAILED]>",
            "Install Certificates.command",
        ),
    ],
)
def test_quarto_is_pinned_and_each_installers_error_is_shown(program, capsys, said, cause):
    conda = program("micromamba", "echo cannot solve >&2; exit 1")
    pip = program("python", f'echo "{said}\nhint: see above" >&2; exit 1')
    causes = f"quarto.org.*\nconda-forge: cannot solve\nPyPI: .*{cause}"
    with pytest.raises(JouleRouteError, match=causes):
        quarto.command()
    assert "That failed (cannot solve). Getting Quarto from PyPI" in capsys.readouterr().err
    assert conda.read_text().endswith(f"conda-forge quarto={quarto.VERSION}\n")
    assert pip.read_text().endswith(f"quarto-cli=={quarto.VERSION}\n")


@pytest.mark.parametrize(("version", "used"), [("1.8.27", False), ("1.9.37", True), ("1.10", True)])
def test_a_quarto_too_old_for_the_pdf_gives_way_to_ours(program, tmp_path, capsys, version, used):
    program("quarto", f"echo {version}")
    program("ours", f"echo {quarto.VERSION}")
    mkdir, cp = (shutil.which(name, path=os.defpath) for name in ("mkdir", "cp"))
    program("micromamba", f'{mkdir} -p "$5/bin"; {cp} "{tmp_path}/ours" "$5/bin/quarto"')
    assert quarto.version(quarto.command()) == (version if used else quarto.VERSION)
    assert ("is 1.8.27, but the PDF needs 1.9.37" in capsys.readouterr().err) != used


def test_a_python_with_no_certificates_is_lent_some_to_get_quarto(program, tmp_path, monkeypatch):
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "absent"))
    program("python", f'echo "$SSL_CERT_FILE" > "{tmp_path}/trusted"; exit 1')
    with pytest.raises(JouleRouteError):
        quarto.command()
    assert ssl.create_default_context(cafile=(tmp_path / "trusted").read_text()[:-1]).get_ca_certs()
