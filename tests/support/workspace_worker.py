"""A second process on a workspace: `edit STORE LINE TIMES`, or `hold STORE`."""

import asyncio
import sys

from backstay import Store


async def edit(ws, line, times):
    for _ in range(int(times)):
        seen = await ws.read("counts")
        lines = seen.text.splitlines()
        lines[int(line)] += "+"
        await ws.write("counts", "\n".join(lines), base=seen.version)


async def hold(ws):
    async with ws.turn("t", run="held") as turn:
        await turn.save(b"half", seen=1, finished=False)
        print(flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        await turn.save(b"too late", seen=2)


if __name__ == "__main__":
    action, location, *arguments = sys.argv[1:]
    store = Store(location, lease_timeout=1 if action == "hold" else None)
    ws = store.workspace("w", actor="-".join(["worker", *arguments[:1]]))
    asyncio.run({"edit": edit, "hold": hold}[action](ws, *arguments))
