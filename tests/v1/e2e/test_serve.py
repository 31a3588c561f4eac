"""A hit inside a sliding-window page, through `vllm serve` and its flags."""

from cold_and_warm import UNIT, Client

from rig.server import Server


def test_conversation_over_http(start):
    with start("gemma3", kind=Server, prefix_match_unit=UNIT) as server:
        client = Client(server, "serve")
        prompt = client.text(1000)
        reply = client.send(prompt)
        assert client.hit(prompt) == 992
        assert client.hit(prompt + reply + client.text(100)) == 992
        assert client.hit(prompt + client.other_than(reply, 100)) == 992
