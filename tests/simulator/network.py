"""Links on one switch, which transfers share fairly, as TCP connections do."""

import asyncio
import heapq
import time


class Port:
    """One direction of a machine's link."""

    def __init__(self, bytes_per_second):
        self.bytes_per_second = bytes_per_second
        self.carried = 0


class Flow:
    def __init__(self, ports, nbytes):
        self.ports, self.left, self.rate = ports, nbytes, 0.0
        self.ended = asyncio.get_running_loop().create_future()


class Network:
    def __init__(self, latency):
        """`latency` is the seconds that a byte takes, one way."""
        self.latency = latency
        self._flows = {}
        self._since, self._timer = 0.0, None

    async def carry(self, source, target, nbytes):
        """Returns when the last byte has arrived."""
        flow = Flow((source, target), nbytes)
        self._catch_up()
        self._flows[flow] = None
        try:
            await flow.ended
        finally:
            if flow in self._flows:
                self._catch_up()
                self._flows.pop(flow)
        source.carried += nbytes
        target.carried += nbytes
        await asyncio.sleep(self.latency)

    def _catch_up(self):
        """Counts the bytes that have passed, and has the links shared out anew."""
        if elapsed := time.monotonic() - self._since:
            self._since = time.monotonic()
            for flow in self._flows:
                flow.left -= flow.rate * elapsed
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_soon(self._reshare)

    def _reshare(self):
        self._catch_up()
        self._timer.cancel()
        for flow in [flow for flow in self._flows if flow.left < 1]:
            del self._flows[flow]
            if not flow.ended.done():
                flow.ended.set_result(None)
        if self._flows:
            share_fairly(self._flows)
            soonest = min(flow.left / flow.rate for flow in self._flows)
            self._timer = asyncio.get_running_loop().call_later(soonest, self._reshare)


def share_fairly(flows):
    """Sets max-min fair rates: the fullest port's flows first, and then what they leave."""
    users = {}
    for flow in flows:
        for port in flow.ports:
            users.setdefault(port, {})[flow] = None
    spare = {port: port.bytes_per_second for port in users}
    ports = [(spare[port] / len(users[port]), rank, port) for rank, port in enumerate(users)]
    heapq.heapify(ports)
    while ports:
        share, rank, port = heapq.heappop(ports)
        if not users[port]:
            continue
        if (larger := spare[port] / len(users[port])) > share * (1 + 1e-9):
            heapq.heappush(ports, (larger, rank, port))
            continue
        for flow in list(users[port]):
            flow.rate = share
            for each in flow.ports:
                del users[each][flow]
                spare[each] -= share
