"""The toolbox: the connections to MCP servers, for all the gateways. See docs/mcp.md."""
