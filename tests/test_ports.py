import socket

from changeover.embedded import programs


def test_a_free_port_goes_to_nobody_but_the_program_that_names_it():
    ports = programs.free_ports(50)
    for _ in range(3000):
        with socket.create_server(("127.0.0.1", 0)) as stranger:
            assert stranger.getsockname()[1] not in ports
    with socket.create_server(("127.0.0.1", ports[0])) as named:
        assert named.getsockname()[1] == ports[0]
