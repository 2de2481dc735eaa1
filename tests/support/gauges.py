"""What a server is busy with."""

from prometheus_client.parser import text_string_to_metric_families


def load(server):
    """The sequences that run and those that wait, from one scrape, since they move between the two."""
    families = {each.name: each for each in text_string_to_metric_families(server.get("/metrics")[1])}
    names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    return tuple(sum(sample.value for sample in families[name].samples) for name in names)
