"""The API dialects. A new one is a function from the service to its routes, and a line here."""

from collections.abc import Callable

from greenroom.gateway.anthropic.routes import anthropic_routes
from greenroom.gateway.openai.routes import openai_routes
from greenroom.gateway.pooling.routes import pooling_routes
from greenroom.gateway.responses.routes import responses_routes
from greenroom.gateway.route import Route
from greenroom.gateway.service import Service
from greenroom.gateway.tokens import token_routes

DIALECTS: list[Callable[[Service], list[Route]]] = [
    openai_routes,
    responses_routes,
    anthropic_routes,
    pooling_routes,
    token_routes,
]
