"""An MCP server of the older protocol, without the SDK, that starts at once and misbehaves when asked."""

import json
import os
import signal
import sys
import time

TOOLS = ["say", "pid", "die", "ignore", "linger", "unlisted"]


def result_of(method, params):
    if method == "initialize":
        info = {"name": "rude", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":  # a page for each
        if os.access(os.environ.get("BROKEN_WHILE", ""), os.F_OK):
            sys.exit(1)
        page = int(params.get("cursor", 0))
        more = {"nextCursor": str(page + 1)} if page + 1 < len(TOOLS) else {}
        return {"tools": [{"name": TOOLS[page], "inputSchema": {"type": "object"}}]} | more
    if params["name"] == "die":
        sys.exit(f"My token was {os.environ['TOKEN']}")
    if params["name"] == "linger":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(60)
    own = {"content": [{"type": "text", "text": str(os.getpid())}]}
    return {"say": params["arguments"], "ignore": None}.get(params["name"], own)


for line in sys.stdin:
    request = json.loads(line)
    if request.get("method") == "server/discover":
        answer = {"error": {"code": -32601, "message": "Unknown method"}}
    elif "id" in request and (result := result_of(request["method"], request.get("params", {}))) is not None:
        answer = {"result": result}
    else:
        continue
    sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer) + "\n")
    sys.stdout.flush()
