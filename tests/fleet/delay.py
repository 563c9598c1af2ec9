"""A proxy that delays both directions: python -m tests.fleet.delay SECONDS HERE THERE PORT..."""

import asyncio
import sys
from contextlib import suppress
from functools import partial


async def carry(delay_s, reader, writer):
    """Each chunk is as late as every other, so the delay takes nothing from the bandwidth."""
    clock, chunks = asyncio.get_running_loop().time, asyncio.Queue()

    async def take():
        with suppress(OSError):
            while chunk := await reader.read(1 << 18):
                chunks.put_nowait((clock() + delay_s, chunk))
        chunks.put_nowait((clock() + delay_s, b""))

    taking = asyncio.create_task(take())
    with suppress(OSError):
        while (item := await chunks.get())[1]:
            await asyncio.sleep(item[0] - clock())
            writer.write(item[1])
            await writer.drain()
    taking.cancel()
    writer.close()


async def connect(delay_s, host, port, reader, writer):
    with suppress(OSError):
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(carry(delay_s, reader, far_writer), carry(delay_s, far_reader, writer))
    writer.close()


async def main(delay_s, here, there, *ports):
    for port in ports:
        await asyncio.start_server(partial(connect, float(delay_s), there, port), here, port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
