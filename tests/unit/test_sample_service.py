import asyncio

from starlette.requests import Request


async def test_one_request_in_every_so_many_fails_even_when_they_overlap(monkeypatch):
    from changeover.local.workloads import echo  # at the top, every pytest worker would spend seconds importing Serve

    monkeypatch.setattr(echo, "FAIL_EVERY", 5)
    monkeypatch.setenv("DELAY_SECONDS", "0.01")
    replica, request = echo.Echo(), Request({"type": "http", "path": "/", "query_string": b"", "headers": []})

    responses = await asyncio.gather(*(replica(request) for _ in range(10)))

    assert [response.status_code for response in responses] == [200, 200, 200, 200, 500] * 2
