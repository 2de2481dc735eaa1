import subprocess
import sys

DROPPED = """
import gc, zmq
from greenroom.transport.contexts import open_context

context = open_context()
cycle = [context, context.socket(zmq.DEALER)]
cycle.append(cycle)
del context, cycle
gc.collect()
"""


def test_collecting_a_context_with_its_socket_does_not_hang():
    assert subprocess.run([sys.executable, "-P", "-c", DROPPED], timeout=120).returncode == 0
