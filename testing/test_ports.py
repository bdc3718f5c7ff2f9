import socket

import torch.distributed as dist

from ports import reserved_port


def test_a_reserved_port_goes_only_to_servers_that_name_it():
    reserved = {reserved_port() for _ in range(20)}
    for _ in range(10_000):  # Without the reservation, about 30 of these would take one.
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in reserved
    port = reserved.pop()
    for _ in range(2):  # A server may also be restarted.
        assert dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False).port == port
