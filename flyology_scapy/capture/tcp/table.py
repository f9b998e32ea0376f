"""The connections that are open, and a memory of those that have ended."""

from collections import OrderedDict

from flyology_scapy.capture.tcp.connection import WINDOW, Connection, Output
from flyology_scapy.capture.tcp.identity import image_of
from flyology_scapy.capture.tcp.lane import distance
from flyology_scapy.capture.tcp.segments import SYN, Segment

MAXIMUM_OPEN_CONNECTIONS = 16_384
MAXIMUM_ENDED_CONNECTIONS = 65_536

Ending = tuple[int, ...]  # where each side's stream stopped
FOREIGN: Ending = ()


class Table:
    def __init__(self) -> None:
        self.open: OrderedDict[int, Connection] = OrderedDict()  # by key; the least recently heard first
        self.ended: dict[int, Ending] = {}
        self.waiting: dict[int, Connection] = {}  # the open ones that may be holding records back
        self.images: set[int] = set()
        self.output: Output = []

    def feed(self, segment: Segment) -> None:
        key = segment.key
        if key in self.waiting:
            self.expire(key, segment.order, segment.time_ns)
        connection = self.open.get(key)
        if connection is not None and connection.is_replaced_by(segment):
            self.end(key, segment)
            connection = self.begin(key)
        elif connection is not None:
            self.open.move_to_end(key)
        elif self._begins_connection(segment):
            connection = self.begin(key)
        else:
            return
        connection.feed(segment)
        self.review(key, connection)

    def expire(self, key: int, order: int, time_ns: int) -> None:
        connection = self.open[key]
        connection.expire(order, time_ns)
        self.review(key, connection)

    def review(self, key: int, connection: Connection) -> None:
        """File the connection by what has become of it."""
        if connection.is_over:
            self.end(key)
        elif connection.waiting_since:
            self.waiting[key] = connection
        elif self.waiting:
            self.waiting.pop(key, None)

    def begin(self, key: int) -> Connection:
        image = image_of(key)
        while image in self.images:
            image = image_of(image + 1)
        self.images.add(image)
        self.ended.pop(key, None)
        self.open[key] = connection = Connection(image, self.output)
        return connection

    def end(self, key: int, successor: Segment | None = None) -> None:
        connection = self.drop(key)
        was_over = connection.is_over
        connection.end(successor)
        if was_over:
            places = tuple(lane.next or 0 for lane in connection.lanes)
            self.ended[key] = FOREIGN if connection.is_foreign and not connection.is_closed else places

    def drop(self, key: int) -> Connection:
        self.waiting.pop(key, None)
        self.images.remove(self.open[key].image)
        return self.open.pop(key)

    def trim(self) -> None:
        """Keep to the limits. A connection that is let go and speaks again is joined in mid-stream."""
        while len(self.open) > MAXIMUM_OPEN_CONNECTIONS:
            self.end(next(iter(self.open)))
        if len(self.ended) > MAXIMUM_ENDED_CONNECTIONS:
            self.ended = dict(list(self.ended.items())[-MAXIMUM_ENDED_CONNECTIONS // 2 :])

    def _begins_connection(self, segment: Segment) -> bool:
        ending = self.ended.get(segment.key)
        if ending is None or segment.flags & SYN:
            return True
        if ending is FOREIGN or not segment.data:
            return False
        return not -WINDOW <= distance(segment.seq, ending[segment.side]) <= 0  # else it is sent again
