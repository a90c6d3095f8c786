"""A prefill server that agrees to one transfer, and takes a signal while the decode server waits for the arrays.

python dying_server.py SIGNAL
"""

import json
import os
import socket
import sys
import time

import jax
from jax.experimental import transfer

server = transfer.start_transfer_server(jax.devices()[0].client, "127.0.0.1:0", ["127.0.0.1:0"])
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    connection, _ = listener.accept()
connection.makefile().readline()
port = int(server.address().rpartition(":")[2])
connection.sendall(json.dumps({"version": 1, "port": port, "transfer_id": 1}).encode() + b"\n")
time.sleep(0.2)
os.kill(os.getpid(), int(sys.argv[1]))
