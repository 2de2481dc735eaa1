from greenroom.gateway.route import Route
from greenroom.gateway.service import Service


def anthropic_routes(service: Service) -> list[Route]:
    return []
