"""`--kv-events-config`: tells a router which prefixes this server can resume from."""
