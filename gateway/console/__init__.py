"""The console: a page of static files, and the one route that it polls."""
