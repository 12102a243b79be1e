import asyncio


async def calls_ended():
    """gRPC finishes a cancelled call in a task of its own. Left behind, it would fail in the next test's event loop."""
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
