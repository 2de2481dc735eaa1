from greenroom.gateway.route import Route
from greenroom.gateway.service import Service


def pooling_routes(service: Service) -> list[Route]:
    return []
