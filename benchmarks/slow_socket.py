"""`python slow_socket.py FRONT BACK SECONDS` joins two Unix sockets, and holds back what BACK sends.

It uses threads, because an event loop rounds each pause up to a whole millisecond.
"""

import contextlib
import queue
import socket
import sys
import threading
import time


def receive(source, chunks, delay_s):
    with contextlib.suppress(OSError):
        while data := source.recv(2**18):
            chunks.put((time.monotonic() + delay_s, data))
    chunks.put(None)


def send(sink, chunks):
    with contextlib.suppress(OSError):
        for due, data in iter(chunks.get, None):
            if (early_s := due - time.monotonic()) > 0:
                time.sleep(early_s)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


def carry(source, sink, delay_s):
    chunks = queue.SimpleQueue()
    threading.Thread(target=receive, args=(source, chunks, delay_s)).start()
    threading.Thread(target=send, args=(sink, chunks)).start()


def serve(front, back, delay_s):
    listener = socket.create_server(front, family=socket.AF_UNIX)
    while True:
        client, server = listener.accept()[0], socket.socket(socket.AF_UNIX)
        if server.connect_ex(back):
            client.close()
        else:
            carry(client, server, 0)
            carry(server, client, delay_s)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], float(sys.argv[3]))
