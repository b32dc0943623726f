"""The bytes that processes have sent and received over TCP, from the kernel's interface that `ss` uses."""

import contextlib
import socket
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

# The names and layouts are those of linux/netlink.h, linux/inet_diag.h and linux/tcp.h.
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST_DUMP = 4, 20, 0x301
INET_DIAG_INFO, TCP_ESTABLISHED = 2, 1
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI48x")
_INODE = struct.Struct("=68xI")
_ATTRIBUTE = struct.Struct("=HH")
_BYTES_ACKED_AND_RECEIVED = struct.Struct("=120x2Q")
ANSWER_S = 1.0


def tcp_bytes(pids: Iterable[int]) -> dict[int, int]:
    """For each open connection of these processes, by its inode. Empty where the kernel does not tell."""
    links = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").glob("*")):
        with contextlib.suppress(OSError):
            links.add(str(path.readlink()))
    counts = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError):
            for message in _connections(family):
                (inode,) = _INODE.unpack_from(message)
                if f"socket:[{inode}]" in links:
                    counts[inode] = _bytes_moved(message[_INODE.size :])
    return counts


def _connections(family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 1 << TCP_ESTABLISHED)
    header = _HEADER.pack(_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST_DUMP, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(ANSWER_S)
        kernel.send(header + request)
        while True:
            data, start = kernel.recv(1 << 16), 0
            while start < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, start)
                if kind != SOCK_DIAG_BY_FAMILY:
                    return
                yield data[start + _HEADER.size : start + length]
                start += _aligned(length)


def _bytes_moved(attributes: bytes) -> int:
    while attributes:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == INET_DIAG_INFO and length >= _ATTRIBUTE.size + _BYTES_ACKED_AND_RECEIVED.size:
            return int(sum(_BYTES_ACKED_AND_RECEIVED.unpack_from(attributes, _ATTRIBUTE.size)))
        attributes = attributes[_aligned(length) :]
    return 0


def _aligned(length: int) -> int:
    return (length + 3) // 4 * 4
