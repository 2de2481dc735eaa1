from greenroom.gateway.route import Route
from greenroom.gateway.service import Service


def responses_routes(service: Service) -> list[Route]:
    return []
