"""A prefill server that stalls in mid-transfer, for a test to kill. It sends a prompt's pages, but never its state.

python dying_server.py BLOCKS.npz

The file has each block's arrays, named "block/array". The last block is the state.
"""

import json
import signal
import socket
import sys

import jax
import numpy as np
from jax.experimental import transfer

SENT = 1
NEVER_POSTED = 2

blocks = {}
for name, array in np.load(sys.argv[1]).items():
    block, _, key = name.partition("/")
    blocks.setdefault(block, {})[key] = jax.device_put(array)
*pages, state = blocks.values()

server = transfer.start_transfer_server(jax.devices()[0].client, "127.0.0.1:0", ["127.0.0.1:0"])
itself = server.connect(server.address())
server.await_pull(SENT, [*pages, itself.pull(NEVER_POSTED, state)])  # so these arrays never become ready
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    connection, _ = listener.accept()
connection.makefile().readline()
port = int(server.address().rpartition(":")[2])
connection.sendall(json.dumps({"version": 1, "port": port, "transfer_id": SENT}).encode() + b"\n")
signal.pause()
