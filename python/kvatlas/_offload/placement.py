"""Where one engine keeps its files, and where its tensor-parallel ranks find its scheduler."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvatlas._offload.identity import digest
from kvatlas._offload.settings import Settings


@dataclass(frozen=True)
class Placement:
    settings: Settings
    engine_id: str
    """A name that the scheduler and the ranks of one engine share, and no other engine has."""
    ranks: int = 1
    dp_rank: int = 0

    @property
    def disk_dir(self) -> Path:
        """Each data-parallel rank gets a subfolder, because the ranks share their settings but not their caches."""
        return Path(self.settings.disk_dir, f"dp-{self.dp_rank}")

    @property
    def peer_listen(self) -> str:
        """The tensor-parallel ranks count up from this port, so each data-parallel rank starts after the last one's."""
        host, _, port = self.settings.peer_listen.rpartition(":")
        if not port.isdigit() or int(port) == 0:
            return self.settings.peer_listen
        return f"{host}:{int(port) + self.dp_rank * self.ranks}"

    @property
    def leader_address(self) -> str:
        address = self.settings.leader_address
        if not address:
            return f"ipc://{self._socket_folder}/leader"
        host, _, port = address.rpartition(":")
        if address.startswith("tcp://") and port.isdigit():
            return f"{host}:{int(port) + self.dp_rank}"
        return f"{address}-{self.dp_rank}" if self.dp_rank else address

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """The time in which the ranks connect. A connection outlives its socket's file, so that is removed afterwards,
        and not even `kill -9` leaves it behind."""
        private = not self.settings.leader_address
        if private:
            self._socket_folder.mkdir(mode=0o700, exist_ok=True)
            if self._socket_folder.lstat().st_uid != os.getuid():
                raise PermissionError(
                    f"{self._socket_folder} belongs to another user; remove it, or set leader_address"
                )
        try:
            yield
        finally:
            socket = Path(self.leader_address.removeprefix("ipc://"))
            with contextlib.suppress(OSError):
                if self.leader_address.startswith("ipc://") and socket.is_socket():
                    socket.unlink()
                if private:
                    self._socket_folder.rmdir()

    @property
    def _socket_folder(self) -> Path:
        return Path(tempfile.gettempdir()) / f"kvatlas-{os.getuid()}-{digest(self.engine_id):016x}"
