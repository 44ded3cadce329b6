"""Concurrent clients that cost little, since they share the cores with the server."""

import asyncio
import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import grpc
import uvloop

CLIENTS = 32
GRPC_PREDICT = "/tensorflow.serving.PredictionService/Predict"


class Load(NamedTuple):
    seconds: float
    latencies: list[float]
    replies: list[bytes]


def send(port: int, route: str, bodies: Iterable[bytes], clients: int = CLIENTS) -> Load:
    """Sends each body. Every client keeps its connection, and sends when it has its last reply.

    The route is a URL's path, or `GRPC_PREDICT`, whose clients share one connection.
    """
    run = _call if route == GRPC_PREDICT else _post
    return uvloop.run(run(port, route, list(bodies), clients))


async def _call(port: int, route: str, bodies: list[bytes], clients: int) -> Load:
    latencies, replies = [0.0] * len(bodies), [b""] * len(bodies)
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        await channel.channel_ready()
        predict = channel.unary_unary(route)

        async def client(work: Iterator[tuple[int, bytes]]) -> None:
            for index, body in work:
                sent = time.perf_counter()
                replies[index] = await predict(body)
                latencies[index] = time.perf_counter() - sent

        start, work = time.perf_counter(), enumerate(bodies)
        await asyncio.gather(*(client(work) for _ in range(clients)))
        return Load(time.perf_counter() - start, latencies, replies)


async def _post(port: int, route: str, bodies: list[bytes], clients: int) -> Load:
    head = (
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
    )
    latencies, replies = [0.0] * len(bodies), [b""] * len(bodies)

    async def client(work: Iterator[tuple[int, bytes]]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, body in work:
            sent = time.perf_counter()
            writer.writelines([head, b"Content-Length: %d\r\n\r\n" % len(body), body])
            headers = await reader.readuntil(b"\r\n\r\n")
            (length,) = re.findall(rb"content-length: (\d+)", headers)
            replies[index] = await reader.readexactly(int(length))
            latencies[index] = time.perf_counter() - sent
            if not headers.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"{route} answered {headers + replies[index]!r}")
        writer.close()

    start, work = time.perf_counter(), enumerate(bodies)
    await asyncio.gather(*(client(work) for _ in range(clients)))
    return Load(time.perf_counter() - start, latencies, replies)
