"""An answer reaches only the question that it is for."""

from greenroom.gateway.questions import Questions
from greenroom.transport.messages import AskGateway, GatewayAnswer


async def test_a_restarted_gateway_ignores_the_answers_that_were_owed_before():
    sent = []
    for tenant in (b"one", b"other"):
        questions = Questions("gateway.2", lambda to, message: sent.append(message))
        questions.peer_up("gateway")
        answer = questions.ask(
            "gateway", lambda number, of=tenant: AskGateway("gateway.2", number, "get", of)
        )
    for question in sent:
        questions.deliver(GatewayAnswer(question.number, question.arguments))
    assert (await answer).result == b"other"
