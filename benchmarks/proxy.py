"""Serves a minimal proxy on loopback, for trying out a prefill and a decode server.

python -m benchmarks.proxy PORT PREFILL_URL DECODE_URL
"""

import sys

from tests.proxy import Proxy

if __name__ == "__main__":
    port, *urls = sys.argv[1:]
    Proxy(int(port), *urls).serve_forever()
