"""What a parent takes from a child that a model can control."""

import asyncio
import socket
from contextlib import closing

import pytest

from tandem_internal.channel import Channel


def test_an_end_that_does_not_unpickle_takes_only_json():
    own_end, other_end = socket.socketpair()
    with closing(Channel(own_end, unpickles=False)) as parent, closing(Channel(other_end)) as child:
        child.send_json({"score": 1})
        child.send({"score": 1})
        assert parent.receive() == {"score": 1}
        with pytest.raises(ValueError):
            parent.receive()


def test_an_event_loop_refuses_a_long_message_and_takes_a_cut_one_as_the_end():
    async def received(sent):
        own_end, other_end = socket.socketpair()
        with other_end:
            other_end.sendall(sent)
        with closing(Channel(own_end)) as parent:
            await parent.move_to_event_loop()
            return await parent.next_json(max_bytes=4)

    assert asyncio.run(received((4).to_bytes(8) + b"true")) == b"true"
    assert asyncio.run(received((4).to_bytes(8) + b"tr")) == b""
    with pytest.raises(ValueError, match="more than 4 bytes"):
        asyncio.run(received((5).to_bytes(8) + b"false"))
