"""`estimate` against whole downloads that wait for their hosts. They cost little CPU, so all run side by side.

python -m benchmarks.estimates [--seconds 600]
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from img2shards.images.drawing import draw

Behaviour = Callable[[int], Awaitable[int]]
"""Waits as a host would for a row, and gives the status."""

_PICTURES = [draw(seed, (64, 48))[0] for seed in range(50)]
_IMG2SHARDS = Path(sys.executable).with_name("img2shards")


def _queueing(seats: int, seconds: float) -> Behaviour:
    room = asyncio.Semaphore(seats)

    async def answer(row: int) -> int:
        async with room:
            return await asyncio.sleep(seconds, 200)

    return answer


def _rate_limited(rate: float, burst: int) -> Behaviour:
    """It delays what exceeds the rate, as nginx's limit_req does."""
    free_at = 0.0

    async def answer(row: int) -> int:
        nonlocal free_at
        free_at = max(free_at, time.monotonic() - burst / rate) + 1 / rate
        return await asyncio.sleep(free_at - time.monotonic(), 200)

    return answer


async def _with_dead_links(row: int) -> int:
    await asyncio.sleep(600 if row % 199 == 1 else 0.1)
    return 404 if row % 13 == 0 else 200


def _cases() -> dict[str, tuple[float, list[Behaviour], tuple[object, ...]]]:
    """Each has the rows a second that it allows, the host of each row in turn, and flags."""
    return {
        "One host that serves 8 at a time, in 0.4 s": (20, [_queueing(8, 0.4)], ()),
        "One host with a rate limit, after a burst": (20, [_rate_limited(20, 100)], ()),
        "A tenth of the rows on a slow host, and dead links": (25, [_queueing(2, 0.8), *[_with_dead_links] * 9], ()),
        "Dead links, under --max_requests_per_second": (20, [_with_dead_links], ("--max_requests_per_second", 20)),
    }


async def _serve(behaviour: Behaviour, address: str) -> str:
    async def reply(request: web.Request) -> web.Response:
        row = int(request.match_info["row"])
        return web.Response(status=await behaviour(row), body=_PICTURES[row % len(_PICTURES)] + b"%d" % row)

    application = web.Application()
    application.router.add_get(r"/{row:\d{1,7}}.jpg", reply)
    await (runner := web.AppRunner(application, handler_cancellation=True)).setup()
    await web.TCPSite(runner, address, 0, backlog=4096).start()
    return f"http://{address}:{runner.addresses[0][1]}"


async def _run(*words: object) -> tuple[bytes, float]:
    start = time.monotonic()
    process = await asyncio.create_subprocess_exec(_IMG2SHARDS, *map(str, words), stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    if process.returncode:
        raise SystemExit(f"img2shards exited with {process.returncode}.")
    return output, time.monotonic() - start


async def _compare(title: str, rows: int, hosts: list[Behaviour], flags: tuple[object, ...]) -> None:
    sites = {host: await _serve(host, f"127.0.0.{number}") for number, host in enumerate(dict.fromkeys(hosts), 1)}
    with tempfile.TemporaryDirectory() as scratch:
        url_list = Path(scratch, "urls.txt")
        url_list.write_text("".join(f"{sites[hosts[row % len(hosts)]]}/{row}.jpg\n" for row in range(rows)))
        flags += ("--image_size", 32, "--log_format", "none", "--output_folder", Path(scratch, "out"))
        printed, spent = await _run("estimate", url_list, "--json", *flags)
        _, truth = await _run(url_list, *flags)
    found = json.loads(printed)
    low, high = found["seconds_interval"]
    print(
        f"| {title} | {rows:,} | {truth:.0f} | {found['seconds']:.0f} ({found['seconds'] / truth - 1:+.0%}) | "
        f"{low:.0f} to {high:.0f}: {'yes' if low <= truth <= high else 'NO'} | {spent:.0f} |",
        flush=True,
    )


async def main(seconds: float) -> None:
    print("| Hosts | Rows | Seconds | Estimate | Interval, and whether it holds | Seconds to estimate |")
    print("|---|---|---|---|---|---|", flush=True)
    await asyncio.gather(*(_compare(title, int(rate * seconds), *rest) for title, (rate, *rest) in _cases().items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="about how long each download takes")
    asyncio.run(main(parser.parse_args().seconds))
