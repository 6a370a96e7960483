"""The one socket that clients reach, and who may come through it."""

import ipaddress
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from seqloader import limits
from seqloader.errors import UsageError
from seqloader.progress import log
from seqloader.transport.addresses import Address
from seqloader.transport.keys import allow_list, worker_secret

_DOMAIN = "seqloader"
_STALLED_MILLISECONDS = 30_000
_FLUSH_MILLISECONDS = 2_000


class Door:
    def __init__(self, bind: Address, keys: Path | None, insecure: bool) -> None:
        address = _resolved(bind)
        if not (keys or insecure or ipaddress.ip_address(address.host).is_loopback):
            raise UsageError(
                f"{bind} can be reached from other hosts, and anyone there could read your data. "
                "Pass --keys with a folder from `seqloader keygen`, or else --insecure."
            )
        if keys and not allow_list(keys):
            raise UsageError(f"{keys / 'clients'} allows no client. Run `seqloader keygen {keys}`.")
        secret = keys and worker_secret(keys)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._authenticator: ThreadAuthenticator | None = None
        self.socket = socket = self._context.socket(zmq.ROUTER)
        socket.router_mandatory, socket.ipv6 = True, ":" in address.host
        socket.maxmsgsize, socket.rcvhwm = limits.REQUEST_BYTES, limits.LANE_ORDERS
        socket.sndhwm = limits.LANE_ORDERS * limits.HOST_PROCESSES
        # A client that has vanished must not keep its blocks in the socket's queue for ever.
        socket.tcp_keepalive, socket.tcp_maxrt = 1, _STALLED_MILLISECONDS
        if keys and secret:
            self._guard(keys, secret)
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(
                f"{bind} cannot be bound: {error.strerror}. Pass another --bind."
            ) from error
        self.address = Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT))

    def close(self) -> None:
        self.socket.close(linger=_FLUSH_MILLISECONDS)
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()

    def _guard(self, keys: Path, secret: bytes) -> None:
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(_DOMAIN, _AllowList(keys))
        self.socket.curve_server, self.socket.curve_secretkey = True, secret
        self.socket.zap_domain = _DOMAIN.encode()
        self.socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)  # no authenticator, no entry


class _AllowList:
    """Read at each handshake, so that keys can be added and revoked without a restart."""

    def __init__(self, keys: Path) -> None:
        self._keys = keys

    def callback(self, domain: str, key: bytes) -> bool:
        if not (allowed := key in allow_list(self._keys)):
            log.warning(
                "refused the key %s, which is not in %s", key.decode(), self._keys / "clients"
            )
        return allowed


def _resolved(bind: Address) -> Address:
    try:
        return bind._replace(host="0.0.0.0" if bind.host == "*" else bind.host).resolve()[0]
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{bind} does not resolve: {error}. Pass another --bind.") from error
