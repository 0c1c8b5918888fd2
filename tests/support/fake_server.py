"""An endpoint that behaves, or misbehaves, as a test tells it to."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web


@contextmanager
def serving(handler):
    async def start():
        application = web.Application(client_max_size=2**26)
        application.router.add_route("*", "/{path:.*}", handler)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def stream(request, pieces=("a", "b"), *, finish="stop", pause_s=0):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await response.write(f"data: {json.dumps({'choices': [{'delta': {'content': piece}}]})}\n\n".encode())
        await asyncio.sleep(pause_s)
    if finish:
        await response.write(
            f"data: {json.dumps({'choices': [{'finish_reason': finish}]})}\n\ndata: [DONE]\n\n".encode()
        )
    return response
