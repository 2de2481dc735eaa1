"""Topologies with nodes, for tests that start none."""

_FRONT = """
[actors]
gateway = { host = "front" }
tokenizer = { host = "front" }
router = { host = "front" }
"""
TWO_NODES = f"""
[nodes]
one = {{ address = "127.0.0.1:7001" }}
two = {{ address = "127.0.0.1:7002" }}
[hosts.front]
node = "one"
[hosts.a]
node = "one"
[hosts.b]
node = "two"
kv_port = 7003
{_FRONT}
[engines]
a = {{ role = "decode" }}
b = {{ role = "prefill", link_cost_ms = 2 }}
"""
JOINING = f"""
[nodes]
one = {{ address = "127.0.0.1:7001" }}
late = {{ address = "[::1]:7004" }}
[hosts]
front = {{ node = "one" }}
c = {{ node = "late" }}
{_FRONT}
[engines.c]
"""
