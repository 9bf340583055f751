"""Starts the programs that are measured, and sees to it that none is left running."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

Figures = Mapping[str, float]

# Far above any single measurement: only a hang reaches it.
TIME_LIMIT_S = 120

# Below those that the kernel hands out, which another copy's client could take before our server.
_PORTS = itertools.cycle(range(20_000, 30_000))


class Unmeasured(Exception):
    """There is no figure. The text says why."""


class Missing(Unmeasured):
    """A program or a device is not there. The text says how to get it."""


@contextlib.contextmanager
def started(command: Sequence[str], settings: Mapping[str, str]) -> Iterator[subprocess.Popen[str]]:
    """Runs a command with default settings but for `settings`, and ends it and its children."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TENSORDUCT_", "UCX_"))
    }
    try:
        process = subprocess.Popen(
            command,
            env={**inherited, **settings},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise Missing(f"cannot run {command[0]}: {error.strerror}") from error
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(command: Sequence[str], settings: Mapping[str, str]) -> str:
    with started(command, settings) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            raise Unmeasured(f"no result within {TIME_LIMIT_S} s") from None
    if process.returncode != 0:
        raise Unmeasured(_complaint(stdout, stderr) or f"exit status {process.returncode}")
    return stdout


def _complaint(stdout: str, stderr: str) -> str:
    return " ".join((stderr.strip() or stdout).split())[-300:]


def free_port() -> int:
    for port in itertools.islice(_PORTS, 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise Unmeasured("no port is free")


def client_output(server: Sequence[str], client: Sequence[str], settings: Mapping[str, str]) -> str:
    """Runs a client against a server that gives no sign of being ready."""
    with started(server, settings) as process:
        deadline = time.monotonic() + TIME_LIMIT_S
        while True:
            time.sleep(0.05)
            if process.poll() is not None:
                raise Unmeasured(_complaint(*process.communicate()))
            try:
                return output_of(client, settings)
            except Unmeasured as error:
                if "refused" not in str(error) or time.monotonic() > deadline:
                    raise


def figures_of(command: Sequence[str], settings: Mapping[str, str]) -> Figures:
    """Runs a program whose last line is a JSON object, and returns the numbers in it."""
    last_line = output_of(command, settings).strip().rpartition("\n")[2]
    try:
        fields = json.loads(last_line)
    except ValueError:
        raise Unmeasured(f"expected JSON, but got {last_line!r}") from None
    return {key: value for key, value in fields.items() if isinstance(value, (int, float))}
