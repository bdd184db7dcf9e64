"""A nats-server that Midspan starts: its configuration, its credentials, its job store and its log."""

import contextlib
import json
import logging
import os
import re
import secrets
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import IO, Any

import msgspec

from midspan.kernels.whole_file import write_whole
from midspan.launcher import data_folder
from midspan.launcher.auth_callout import AuthCallout
from midspan.launcher.broker_accounts import LOCAL, PREMISES, USERS, accounts
from midspan.launcher.nats_server import find_nats_server
from midspan.launcher.own_config import OwnConfig
from midspan.launcher.processes import spawn
from midspan.shared.config.settings import Settings
from midspan.shared.config.sites import SERVICES
from midspan.shared.protocol.addresses import broker_address, with_user
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.transport import logins
from midspan.shared.transport.ports import listen

log = logging.getLogger(__name__)

GLOBAL = "$G"
"""The one account of a broker that is given none."""
STORE_OPTIONS = {
    "sync_interval": "always",
    # Left alone, the limit is a share of what was free at the start, and stays so when space returns.
    "max_file_store": 1 << 50,
}
START_SECONDS = 120.0
REPEAT_SECONDS = 60.0
MAX_LINES_A_MINUTE = 100
_LINE = re.compile(r"\[\d+\] (?:[\d/]+ [\d:.]+ )?\[([A-Z]{3})\] (.*)")
_NO_NEWS = re.compile(
    # A line about one client may quote what it sent. The passwords are in a private file.
    r"cid:\d+ - (?!.*(?:Slow Consumer|authentication error))|Plaintext passwords|Trapped \"terminated\""
)


class Broker:
    """Holds the data folder and answers the auth callout from `open` to `close`, however often the server starts."""

    def __init__(self, settings: Settings, scratch: Path, stores_jobs: bool) -> None:
        self._settings = settings
        self._host, self._port = broker_address(settings.broker_url)
        self._config = scratch / "nats.conf"
        self._store = (settings.data_dir or scratch).absolute() if stores_jobs else None
        self._own = OwnConfig(settings.nats_config) if settings.nats_config else None
        self.has_accounts = not (self._own and self._own.access_options)
        """Midspan's own, that is."""
        self._passwords = {user: secrets.token_hex(16) for user in USERS}
        self._locks: list[int] = []
        self._cleanup = contextlib.ExitStack()
        self._callout: AuthCallout | None = None
        self._last_words = "it said nothing"

    def open(self) -> None:
        settings, own = self._settings, self._own
        listen(self._host, self._port, "--nats-port").close()
        if self._store:
            self._locks.append(data_folder.lock(self._store))
            self._cleanup.callback(os.close, self._locks[0])
        self._program = find_nats_server(settings.cache_dir).absolute()
        self._options: dict[str, Any] = {}
        if self._store:
            # In capitals, it adds to a file's own `jetstream` block, where the same spelling would replace that.
            unset = {name: value for name, value in STORE_OPTIONS.items() if not own or name not in own.words}
            self._options["JETSTREAM"] = unset
        if not self.has_accounts:
            self._leave_access_to_the_file()
            return
        site = own.site if own else None
        if self._store and not site:
            data_folder.move_store(self._store, GLOBAL, LOCAL)
        self._share_logins()
        self._callout = callout = AuthCallout(self._near_url(), self._passwords, settings.api_key)
        self._options |= accounts(PREMISES if site else LOCAL, site or "*", self._passwords, callout.signer.issuer)
        callout.start()
        self._cleanup.callback(callout.stop)

    def close(self) -> None:
        self._cleanup.close()

    def _leave_access_to_the_file(self) -> None:
        assert self._own
        if self._store:
            data_folder.move_store(self._store, LOCAL, GLOBAL)
            log.warning(
                "%s sets `%s`, so it alone decides who may use the job API and read others' jobs",
                self._settings.nats_config,
                self._own.access_options[0],
            )

    def _near_url(self) -> str:
        """A broker that listens on every address is reached on loopback."""
        url = self._settings.broker_url
        return url.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")

    def _share_logins(self) -> None:
        """With services that are started by hand. Those in --nats-credentials last; the others end with this run."""
        given = self._settings.nats_credentials
        folder = given or logins.default_folder(self._port)
        if not given:
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for service in SERVICES:
                file = logins.login_file(folder, service)
                if given and file.exists():
                    self._passwords[service] = logins.read_login(file).password
                else:
                    login = logins.Login(logins.VERSION, service, self._passwords[service])
                    write_whole(file, msgspec.json.encode(login), private=True)
        except OSError as error:
            if given:
                raise MidspanError(f"cannot write to --nats-credentials {folder}: {error.strerror}") from None
            log.warning("no service can be added by hand, since %s cannot be written: %s", folder, error.strerror)

    def url_for(self, service: str, url: str | None = None) -> str:
        """With the service's own password. `url` is another way to this broker."""
        url = url or self._settings.broker_url
        return with_user(url, service, self._passwords[service]) if self.has_accounts else url

    def start(self) -> "subprocess.Popen[bytes]":
        own = self._settings.nats_config
        if self._callout:
            self._callout.ready.clear()
        lines = [f"{name}: {json.dumps(value)}\n" for name, value in self._options.items()]
        if own:
            # An include is always taken from the including file's folder, and what follows it wins.
            path = os.path.relpath(own.parent.resolve() / own.name, self._config.parent.resolve())
            lines.insert(0, f'include "{path}"\n' if "'" in path else f"include '{path}'\n")
        write_whole(self._config, "".join(lines).encode(), private=True)
        command = [str(self._program), "-a", self._host, "-p", str(self._port), "-c", str(self._config.resolve())]
        if self._store:
            command += ["--jetstream", "--store_dir", str(self._store)]
        # The server has the lock too, in case it outlives this process.
        process = spawn(command, self._settings, folder=own and own.parent, stderr=subprocess.PIPE, keep=self._locks)
        self._reader = threading.Thread(target=self._read_log, args=(process.stderr,), daemon=True)
        self._reader.start()
        return process

    def wait_until_ready(self, process: "subprocess.Popen[bytes]") -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._is_ready():
            if process.poll() is not None:
                self._reader.join()
                raise MidspanError(f"nats-server did not start: {self._last_words}")
            if time.monotonic() > deadline:
                raise MidspanError(f"nats-server took no connection within {START_SECONDS:.0f} seconds")
            time.sleep(0.01)

    def _is_ready(self) -> bool:
        if self._callout:
            return self._callout.ready.is_set()
        try:
            socket.create_connection(broker_address(self._near_url()), timeout=1).close()
        except OSError:
            return False
        return True

    def _read_log(self, pipe: IO[bytes]) -> None:
        """Passes on all but its routine notices. What it repeats, as on a full disk, shows once a minute."""
        shown: set[str] = set()
        since = time.monotonic()
        with pipe:
            for raw in pipe:
                line = ascii(raw.decode(errors="replace").strip())[1:-1]
                labelled = _LINE.fullmatch(line)
                if not labelled:  # What it says of its configuration, before it has a log.
                    self._last_words = line.removeprefix("nats-server: ") or self._last_words
                    continue
                level, text = labelled.groups()
                if level in ("DBG", "TRC"):
                    log.info("nats-server: %s", text)
                if level not in ("WRN", "ERR", "FTL") or _NO_NEWS.search(text):
                    continue
                self._last_words = text
                if time.monotonic() - since > REPEAT_SECONDS:
                    shown.clear()
                    since = time.monotonic()
                kind = re.sub(r"\d+", "", text)
                if kind not in shown and len(shown) < MAX_LINES_A_MINUTE:
                    shown.add(kind)
                    log.warning("nats-server: %s", text)
